"""From a label map to the volume, area and thickness of each label, under the names that they deserve."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from scipy import ndimage

from mpunet_variants.morphometry.bones import faces_on_bone
from mpunet_variants.morphometry.pieces import cut_out, without_islands
from mpunet_variants.morphometry.plates import Plate, may_be_plate
from mpunet_variants.support.machine import cores, threaded
from mpunet_variants.volumes.volume import LabelMap

Row = dict[str, Any]
MID_SURFACE = "mid-surface"
NAME_COLUMNS = ("volume_name", "area_name", "thickness_name")
MEASURE_NAMES = {  # by whether a plate is cartilage, and whether it lies on bone
    (True, True): ("VC", "cAB", "ThCcAB"),
    (True, False): ("VC", MID_SURFACE, "ThCcAB (mid-surface)"),
    (False, True): ("volume", "bone side", "thickness (bone side)"),
    (False, False): ("volume", MID_SURFACE, "thickness (mid-surface)"),
}
CARTILAGE_COVERED = 0.5  # a nameless plate with this share on a bone is cartilage; a meniscus may brush one
BULKY = 1.5  # times a plate's thickness: what could be its bone, and not the cartilage across the joint
THIN_MM = 4  # what else may be the cartilage across the joint
_NAMELESS = re.compile(r"(class|label|segment)?[\W\d_]*")
_CARTILAGE = re.compile(r"cart[ií]lag|knorpel|kraakbeen|(?<![a-z])cart(?![a-z])")
_OTHER_TISSUE = re.compile(r"menis[ck]|labr(um|al)|(?<![a-z])dis[ck]|ligament|tendon|fibro|subchondral")
_BONE_STEMS = re.compile(r"fem(?=ur|or)|tibia|patell|fibula|humer|glenoid|acetabul|tal(?=us|ar)")


@dataclass(frozen=True)
class Roles:
    """What is known of a label map's values."""

    cartilage: Collection[int] = ()  # if empty, every label that is shaped like a plate is measured as one
    bone: Collection[int] = ()
    names: Mapping[int, str] = field(default_factory=dict)
    ignore: int | None = None

    def is_cartilage(self, value: int, share_on_bone: float) -> bool:
        name = self.names.get(value, "").casefold()
        suggested = share_on_bone >= CARTILAGE_COVERED if _NAMELESS.fullmatch(name) else bool(_CARTILAGE.search(name))
        return value in self.cartilage or (suggested and not _OTHER_TISSUE.search(name))

    def may_lie_on(self, value: int, other: int) -> bool:
        """By their names, tibial cartilage does not lie on a femur."""
        own, others = (set(_BONE_STEMS.findall(self.names.get(v, "").casefold())) for v in (value, other))
        return other not in (self.ignore, *self.cartilage) and (not (own and others) or bool(own & others))


def measure_labels(labels: LabelMap, roles: Roles) -> tuple[dict[int, Row], dict[int, Plate]]:
    """A row for each label value that the map holds, and the plates among them."""
    values = labels.values.tolist()
    boxes = {index: box for index, box in enumerate(ndimage.find_objects(labels.indices), 1) if box}

    @cache
    def rough_mm(index: int) -> float:
        return cut_out(labels.indices, index, boxes[index], labels.grid).rough_mm

    def plate_of(index: int) -> Plate | None:
        if values[index] in roles.bone or (roles.cartilage and values[index] not in roles.cartilage):
            return None
        cutout = cut_out(labels.indices, index, boxes[index], labels.grid)
        if not (roles.cartilage or may_be_plate(cutout)):
            return None
        plate = Plate(without_islands(cutout))
        return plate if roles.cartilage or plate.is_plate() else None

    def measured(index: int) -> tuple[Row, Plate | None]:
        volume_mm3 = float(np.count_nonzero(labels.indices[boxes[index]] == index) * labels.grid.voxel_mm3)
        if not (plate := plate_of(index)):
            return {"volume_mm3": volume_mm3}, None

        def may_be_bone(other: int) -> bool:
            return roles.may_lie_on(values[index], values[other]) and rough_mm(other) > BULKY * plate.cutout.rough_mm

        def is_thin(other: int) -> bool:
            if values[other] in (roles.ignore, *roles.bone):
                return False
            return roles.is_cartilage(values[other], 0) or rough_mm(other) < THIN_MM * plate.scale

        bones = {
            other for other in boxes if values[other] in roles.bone and roles.may_lie_on(values[index], values[other])
        }
        found = plate.measures(faces_on_bone(plate, labels, index, bones, may_be_bone, is_thin) if bones else None)
        cartilage = roles.is_cartilage(values[index], found.on_bone * found.area_mm2 / plate.mid_area_mm2)
        row = {"volume_mm3": volume_mm3, "area_mm2": found.area_mm2, "thickness_mm": found.thickness_mm}
        names = dict(zip(NAME_COLUMNS, MEASURE_NAMES[cartilage, found.on_bone], strict=True))
        return row | names | {"islands_mm3": volume_mm3 - plate.volume_mm3}, plate

    wanted = {values[index]: index for index in boxes if values[index] != roles.ignore}
    results = dict(zip(wanted, threaded(measured, wanted.values(), min(cores(), 4)), strict=True))
    rows = {value: row for value, (row, _) in results.items()}
    return rows, {value: plate for value, (_, plate) in results.items() if plate}
