"""A project's folder, and what its user chose."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mpunet_variants.cohort.cases import Case, read_cases
from mpunet_variants.cohort.store import Store, Summary
from mpunet_variants.errors import MpvError
from mpunet_variants.networks.registry import core_names, network_settings
from mpunet_variants.settings.config_file import differences, overridden, read_settings
from mpunet_variants.settings.schema import Network, Settings
from mpunet_variants.training.plan import make_plan

CONFIG, CASES, PLAN = "config.yaml", "cases.csv", "plan.json"


class Plan(BaseModel):
    """What `init-project` was told and what it wrote. Whatever differs in `config.yaml` is the user's edit."""

    written: Settings
    overrides: dict[str, Any]
    plain_network: Network
    data: str  # relative to the project
    cases: list[str]


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def store(self) -> Store:
        return Store(self.folder / "cache")

    def read(self) -> tuple[Settings, list[Case]]:
        return self.settings(), read_cases(self.folder / CASES)

    def plan(self) -> Plan | None:
        """None in a project of format 1."""
        if not (self.folder / PLAN).exists():
            return None
        try:
            return Plan.model_validate_json((self.folder / PLAN).read_bytes())
        except ValidationError:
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

    def overrides(self, scans: list[Summary]) -> dict[str, Any]:
        """What the user set or edited, apart from the architecture's name. The rest may be planned again."""
        settings, plan = self._config(), self.plan()
        if plan:
            return _edits(settings, plan)
        # Format 1 stored no plan, nor which architecture it was for: that is the one that leaves the fewest edits.
        options: dict[str, Any] = {"preset": settings.preset, "views": len(settings.planes.views), "overrides": {}}
        plans = [
            make_plan(scans, settings.data, core=core, seed=settings.seed, **options)
            for core in (settings.network.core, *core_names())
        ]
        return min((_without_names(differences(settings, other)) for other in plans), key=len)

    def _config(self) -> Settings:
        if not (self.folder / CONFIG).is_file():
            raise MpvError(f"{self.folder} is not a project: it has no {CONFIG}. Make one with `mpv init-project`.")
        return read_settings(self.folder / CONFIG)


def _edits(settings: Settings, plan: Plan) -> dict[str, Any]:
    return _without_names(plan.overrides | differences(settings, plan.written))


def _without_names(values: dict[str, Any]) -> dict[str, Any]:
    """Without what a plan takes as arguments."""
    arguments = ("data.", "network.core", "seed", "preset", "format")
    return {key: value for key, value in values.items() if not key.startswith(arguments)}
