"""A project's folder, and what its user chose."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mpunet_variants.cohort.cache import Cache
from mpunet_variants.cohort.cases import Case, cases_bytes, no_cases, read_cases
from mpunet_variants.cohort.layouts import Dataset, find_dataset
from mpunet_variants.cohort.pool import pool_bytes, read_pool
from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.errors import MpvError
from mpunet_variants.networks.registry import architecture_names, network_settings
from mpunet_variants.planning.plan import make_plan
from mpunet_variants.settings.config_file import SECTIONS, differences, overridden, read_settings, settings_bytes
from mpunet_variants.settings.schema import Network, Settings
from mpunet_variants.support.console import listed, notice, say, warn
from mpunet_variants.support.provenance import OutputFolder

CONFIG, CASES, UNLABELLED, PLAN = "config.yaml", "cases.csv", "unlabelled.csv", "plan.json"
MODEL_NAME, CHECKPOINT = "model.mpv", "checkpoint.npz"


class Plan(BaseModel):
    """What `init-project` was told and what it wrote. Whatever differs in `config.yaml` is the user's edit."""

    written: Settings
    overrides: dict[str, Any]
    plain_network: Network
    data: str  # relative to the project; empty if it was made without labels
    cases: dict[str, str]  # the digest of each scan in the data
    adapts: str = ""  # without labels: the digest of the model whose settings these are


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def cache(self) -> Cache:
        return Cache(self.folder / "cache")

    def read(self) -> tuple[Settings, list[Case]]:
        """A project of unlabelled scans alone has no cases, and no classes until it is given a model to adapt."""
        settings, cases = self.settings(), read_cases(self.folder / CASES)
        if not (cases or self.pool()):
            raise MpvError(no_cases(self.folder / CASES))
        if cases and not settings.data.classes:
            raise MpvError(f"{self.folder / CONFIG} lists no classes. Add the label values and their names.")
        return settings, cases

    def pool(self) -> list[Case]:
        """The unlabelled scans."""
        return read_pool(self.folder / UNLABELLED)

    def write_plan(self, plan: Plan) -> None:
        """Also as `config.yaml`. One that the user has edited is kept beside it."""
        files = OutputFolder(self.folder)
        files.write(PLAN, json.dumps(plan.model_dump(), indent=1).encode())
        files.write(CONFIG, settings_bytes(plan.written))

    def write_cases(self, cases: list[Case], pool: list[Case]) -> None:
        files = OutputFolder(self.folder)
        if pool or (self.folder / UNLABELLED).exists():
            files.write(UNLABELLED, pool_bytes(pool, self.folder))
        files.write(CASES, cases_bytes(cases, self.folder))

    def plan(self) -> Plan | None:
        """None in a project of format 1."""
        if not (self.folder / PLAN).exists():
            return None
        try:
            return Plan.model_validate(json.loads((self.folder / PLAN).read_bytes()))  # json keeps any folder's name
        except ValueError:
            raise MpvError(f"{self.folder / PLAN} is damaged. Restore it, or remove it.") from None

    def settings(self) -> Settings:
        """Those of `config.yaml`. Where it names another architecture than was planned, that one's own size."""
        settings, plan = self._config(), self.plan()
        network = settings.network
        if plan and settings.preset != plan.written.preset:
            raise MpvError(
                f"{self.folder / CONFIG} has the preset {settings.preset}, but its values are {plan.written.preset}'s. "
                f"Undo the edit, or run `mpv init-project` again with --preset {settings.preset} --overwrite."
            )
        if plan and network.core != plan.written.network.core:
            own = network_settings(network.core, settings.preset, plan.plain_network)
            edits = {key: value for key, value in _edits(settings, plan).items() if key.startswith("network.")}
            return overridden(settings.model_dump() | {"network": own.model_dump()}, edits, CONFIG)
        if not plan and not network.depths and network_settings(network.core, settings.preset).depths:
            # A chain's name was put on a single U's values.
            return settings.model_copy(update={"network": network_settings(network.core, settings.preset, network)})
        return settings

    def overrides(self, scans: list[CaseProperties]) -> dict[str, Any]:
        """What the user set or edited, apart from the architecture's name. The rest may be planned again."""
        settings, plan = self._config(), self.plan()
        if plan:
            return _edits(settings, plan)
        # Format 1 stored no plan, nor which architecture it was for: that is the one that leaves the fewest edits.
        options: dict[str, Any] = {"preset": settings.preset, "views": len(settings.planes.views), "overrides": {}}
        plans = [
            make_plan(scans, settings.data, core=core, seed=settings.seed, **options)
            for core in (settings.network.core, *architecture_names())
        ]
        return min((_without_names(differences(settings, other)) for other in plans), key=len)

    def name_what_is_unused(self, cases: list[Case]) -> None:
        """Warn of scans that have joined the data since the project was made, and of edits that have no effect."""
        plan, settings = self.plan(), self.settings()
        data = (self.folder / plan.data if plan.data else None) if plan else _data_folder(cases)
        known = {path.resolve() for case in cases + self.pool() for path in case.image}
        with suppress(MpvError, OSError):  # the data may since have been arranged otherwise
            dataset = find_dataset(data, settings.data.series) if data else Dataset()
            images = {case.name: case.image[0] for case in dataset.cases} | dataset.unlabelled
            removed = set(plan.cases if plan else ())  # a row that the user deleted is no news
            if new := [name for name, path in images.items() if path.resolve() not in known and name not in removed]:
                warn(
                    f"These scans are not in {self.folder / CASES}, and are not used: {listed(new)}. To take them in, "
                    f"run `mpv add {self.folder} {os.path.normpath(data or '')}`."
                )
        if idle := [key for key in (_edits(self._config(), plan) if plan else ()) if not _has_effect(key, settings)]:
            notice(f"With this architecture, schedule and placement, these settings have no effect: {listed(idle)}.")
        if plan and settings.network.core != plan.written.network.core:
            size = [f"{key}={value}" for key, value in differences(settings, self._config()).items()]
            say(f"{settings.network.core} is used at its own size{': ' * bool(size)}{listed(size)}.")

    def _config(self) -> Settings:
        if not (self.folder / CONFIG).is_file():
            raise MpvError(f"{self.folder} is not a project: it has no {CONFIG}. Make one with `mpv init-project`.")
        return read_settings(self.folder / CONFIG)


def _edits(settings: Settings, plan: Plan) -> dict[str, Any]:
    return _without_names(plan.overrides | differences(settings, plan.written))


def _without_names(values: dict[str, Any]) -> dict[str, Any]:
    """Without what a plan takes as arguments. A study names its numbers of views, so it never drops any."""
    arguments = ("data.", "network.core", "seed", "preset", "format", "training.drop_views")
    return {key: value for key, value in values.items() if not key.startswith(arguments)}


def _data_folder(cases: list[Case]) -> Path | None:
    """Format 1 did not store it; it is known where all images lie in one images/."""
    [folder, *others] = {case.image[0].parent for case in cases}
    return folder.parent if not others and folder.name.lower().startswith("images") else None


def _has_effect(key: str, settings: Settings) -> bool:
    section, _, name = key.partition(".")
    network, training = settings.network, settings.training
    is_chain = bool(network_settings(network.core, settings.preset).depths)
    applies = {
        "Chains": is_chain or ":" in network.core,
        "plateau": training.schedule == "plateau",
        "patches": training.placement == "patches",
    }
    topic = (SECTIONS[section].model_fields[name].description or "").partition(":")[0]
    return applies.get(topic, True) and not (key == "network.levels" and is_chain and network.depths)


def present_classes(model: Path, classes: dict[int, str]) -> dict[int, str]:
    """A model file's classes, under the names that the `config.yaml` of its project gives them now."""
    folder = model.absolute().parent
    if folder.name.startswith("fold_") and len(folder.parents) > 2:
        folder = folder.parents[2]
    if model.name != MODEL_NAME or not (folder / CONFIG).is_file():
        return classes
    present = read_settings(folder / CONFIG).data.classes
    if present.keys() == classes.keys():
        return present
    warn(f"{folder / CONFIG} has other classes than the model, which is used as trained. Train again to apply them.")
    return classes


def check_schedule(settings: Settings, pool: list[Case]) -> None:
    if pool and settings.training.schedule != "linear":
        raise MpvError(
            "Unlabelled scans are learnt in rounds over the budget, which a schedule that stops on stalls lacks. "
            "Use the preset fast, or do without them."
        )
