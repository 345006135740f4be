"""A table and a page that put the predictions most in doubt first."""

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel

from mpunet_variants.formats.colours import class_colours
from mpunet_variants.reports.pages import render
from mpunet_variants.support.tables import table_bytes

TABLE, PAGE = "qc.csv", "qc.html"


class Quality(BaseModel):
    agreement: float | None  # None with one view
    entropy: float
    flags: list[str]
    unit: str  # of `volumes`
    volumes: dict[str, float]  # by class name
    islands_mm3: float = 0  # removed from the prediction
    corrected: bool = False  # by hand, since it was predicted

    def renamed(self, names: list[str]) -> "Quality":
        """With the classes' present names."""
        if len(names) != len(self.volumes) or names == list(self.volumes):
            return self
        patterns = ("empty: {}", "unlike training: {} volume")
        pairs = zip(self.volumes, names, strict=True)
        new_flag = {pattern.format(old): pattern.format(new) for old, new in pairs for pattern in patterns}
        volumes = dict(zip(names, self.volumes.values(), strict=True))
        return self.model_copy(update={"volumes": volumes, "flags": [new_flag.get(flag, flag) for flag in self.flags]})

    @property
    def rank(self) -> tuple[float, bool, float]:
        """Lower is worse. Without agreement, an empty class comes first, however sure the network is of it."""
        return (
            1 + self.corrected if self.agreement is None else self.agreement,
            all(self.volumes.values()),
            -self.entropy,
        )


def thumbnail_name(case: str) -> str:
    return f"qc/{case}.jpg"


def quality_files(scans: Mapping[str, Quality], classes: Mapping[int, str]) -> dict[str, bytes]:
    ranked = sorted(scans.items(), key=lambda item: (item[1].rank, item[0]))
    rows: list[dict[str, Any]] = [
        {"case": case, "agreement": scan.agreement, "entropy": scan.entropy, "flags": "; ".join(scan.flags)}
        | {f"{scan.unit}_{name.replace(' ', '_')}": volume for name, volume in scan.volumes.items()}
        | ({"entropy": None, "corrected": "yes"} if scan.corrected else {"corrected": "no"})
        | {"islands_removed_mm3": scan.islands_mm3}
        for case, scan in ranked
    ]
    colours = ["#" + bytes(round(255 * part) for part in colour).hex() for colour in class_colours(len(classes))]
    legend = list(zip(classes.values(), colours, strict=True))
    page = render("quality.html", scans=ranked, legend=legend, thumbnail_name=thumbnail_name)
    return {TABLE: table_bytes(rows), PAGE: page}
