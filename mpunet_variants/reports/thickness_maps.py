"""A folder of thickness pictures and meshes."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from threading import Lock

from mpunet_variants.morphometry.plates import Plate
from mpunet_variants.settings.schema import unnamed
from mpunet_variants.support.provenance import OutputFolder

_MESH = re.compile(r"label_-?\d+\.vtk")
_DRAWING = Lock()  # matplotlib's fonts are shared


@dataclass(frozen=True)
class ThicknessMaps:
    folder: OutputFolder

    def names(self, case: str) -> list[str]:
        """A case's picture, and those of its meshes that are there."""
        meshes = (path.name for path in (self.folder.path / case).glob("*.vtk"))
        return [f"{case}.png", *(f"{case}/{name}" for name in meshes if _MESH.fullmatch(name))]

    def write(self, case: str, plates: dict[int, Plate], names: Mapping[int, str]) -> None:
        from mpunet_variants.reports.thickness import mesh_bytes, thickness_picture  # Deferred: slow.

        files = {f"{case}/label_{value}.vtk": mesh_bytes(plate) for value, plate in plates.items()}
        if plates:
            titled = {names.get(value, unnamed(value)): plate for value, plate in plates.items()}
            with _DRAWING:
                files[f"{case}.png"] = thickness_picture(case, titled)
        for stale in set(self.names(case)) - set(files):
            self.folder.remove(stale)
            if (self.folder.path / stale).exists():  # format 1 kept no record of single files
                self.folder.set_aside(stale)
        for name, content in files.items():
            self.folder.write(name, content)

    def keep_only(self, cases: Collection[str]) -> None:
        """Remove what an earlier run on these inputs drew for cases that have since gone, or failed."""
        for name in self.folder.names():
            case = name.partition("/")[0] if "/" in name else name.removesuffix(".png")
            if case not in cases and self.folder.is_this_work(name):
                self.folder.remove(name)
