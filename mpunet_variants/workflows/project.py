"""A project's folder."""

from dataclasses import dataclass
from pathlib import Path

from mpunet_variants.cohort.cases import Case, read_cases
from mpunet_variants.cohort.store import Store
from mpunet_variants.errors import MpvError
from mpunet_variants.settings.config_file import read_settings
from mpunet_variants.settings.schema import Settings

CONFIG, CASES = "config.yaml", "cases.csv"


@dataclass(frozen=True)
class Project:
    folder: Path

    @property
    def store(self) -> Store:
        return Store(self.folder / "cache")

    def read(self) -> tuple[Settings, list[Case]]:
        if not (self.folder / CONFIG).is_file():
            raise MpvError(f"{self.folder} is not a project: it has no {CONFIG}. Make one with `mpv init-project`.")
        return read_settings(self.folder / CONFIG), read_cases(self.folder / CASES)
