"""Remove islands: components of a predicted class that are unlike any in the training labels."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from mpunet_variants.inference.components import Components
from mpunet_variants.settings.schema import Section
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import IGNORED

ADJOINING_SLICES = 2.1  # between voxel centres: one missed slice does not part a structure
SPECK_VOXELS = 8  # a smaller fragment is noise, or a slip of the brush, unless it adjoins its class
WORN_SHARE = 0.1  # of a part's least volume: enough for a part that is expected, such as the second kidney
EMBEDDED_SHARE = 0.9  # of a surface, facing another class
TWIN_SHARE = 0.5  # of the largest component: one so large is a second of its kind, wherever it lies


class IslandRule(Section):
    """What is plausible for one class. A part stands by itself; a fragment must lie near a part."""

    parts: int = Field(ge=1)  # the usual number
    part_mm3: float = Field(ge=0)  # the least volume of a part
    fragment_mm3: float = Field(ge=0)
    fragment_mm: float = Field(ge=0)  # the widest gap between a fragment and the rest of its class
    anatomy_mm: float | None = Field(gt=0)  # the widest gap between a part and other classes; None: any
    lining: bool  # the class lies on others, as cartilage on bone, so `anatomy_mm` holds for fragments too
    embedded: bool  # the class lies within others, so its fragments may too


class Postprocessing(Section):
    rules: list[IslandRule | None]  # for each foreground class; None leaves it as predicted

    @classmethod
    def of_ensemble(cls, members: "Sequence[Postprocessing | None]") -> "Postprocessing | None":
        """For each class that most members have a rule for, the most lenient of their limits."""
        rules: list[IslandRule | None] = []
        for of_class in zip(*(member.rules for member in members if member), strict=True):
            found = [rule for rule in of_class if rule]
            rules.append(_most_lenient(found) if 2 * len(found) > len(members) else None)
        return cls(rules=rules) if any(rules) else None

    def remove_islands(self, indices: np.ndarray, grid: Grid) -> np.ndarray:
        """Change C-ordered uint8 class indices in place. Return the mm³ taken from each class, the background first."""
        components = Components.of(indices, grid)
        islands = _islands(components, indices, {index: rule for index, rule in enumerate(self.rules, 1) if rule})
        components.paint(islands, indices, IGNORED)  # so that no island takes another island's label
        for island in sorted(islands, key=lambda island: -components.extent_mm([island])):  # outer ones first
            borders = components.borders_mm2([island], indices)
            enclosed = borders[1:].sum() > borders[0]
            components.paint([island], indices, 1 + int(borders[1:].argmax()) if enclosed else 0)
        return np.bincount(components.classes[islands], components.mm3[islands], len(self.rules) + 1).astype(float)


def _most_lenient(rules: list[IslandRule]) -> IslandRule:
    gaps = [rule.anatomy_mm for rule in rules if rule.anatomy_mm]
    return IslandRule(
        parts=max(rule.parts for rule in rules),
        part_mm3=min(rule.part_mm3 for rule in rules),
        fragment_mm3=min(rule.fragment_mm3 for rule in rules),
        fragment_mm=max(rule.fragment_mm for rule in rules),
        anatomy_mm=max(gaps) if len(gaps) == len(rules) else None,
        lining=all(rule.lining for rule in rules),
        embedded=any(rule.embedded for rule in rules),
    )


def _islands(components: Components, indices: np.ndarray, rules: dict[int, IslandRule]) -> list[int]:
    classes, mm3 = components.classes, components.mm3
    adjoining_mm = ADJOINING_SLICES * float(components.grid.spacing.max())
    members = {index: components.largest_first(index) for index in rules}
    large = mm3 >= np.array([rules[index].part_mm3 if index in rules else 0 for index in range(256)])[classes]
    expected = np.zeros(len(classes), bool)
    for index, rule in rules.items():
        expected[members[index][:1]] = True
        expected[[m for m in members[index][: rule.parts] if mm3[m] >= WORN_SHARE * rule.part_mm3]] = True
    twins = {index: [m for m in own if mm3[m] >= TWIN_SHARE * mm3[own[0]]] for index, own in members.items()}
    # More full-sized parts than usual show that the scan holds the anatomy twice, as with two knees.
    repeated = [m for index, own in twins.items() if large[own].sum() > rules[index].parts for m in own]

    islands = []
    for index, rule in rules.items():
        if expected[members[index]].all():
            continue
        anatomy = components.runs[((large | expected) & (classes != index))[components.owners]]
        anatomy_mm = max(rule.anatomy_mm or 0, adjoining_mm)
        hosts = [member for member in repeated if classes[member] != index]
        parts, rest = list[int](), list[int]()
        for member in members[index]:
            is_part = expected[member] or member in twins[index]
            if large[member] and not is_part:
                is_part = bool(hosts) or not rule.anatomy_mm or components.is_near(member, anatomy, anatomy_mm)
            (parts if is_part else rest).append(member)
        parts += _parts_of_other_anatomy(components, rule, parts, rest, hosts, anatomy_mm)
        gaps_mm = {}
        for member in rest:
            if mm3[member] < rule.fragment_mm3 or (not rule.embedded and _is_embedded(components, member, indices)):
                continue
            speck = components.voxels[member] < SPECK_VOXELS
            in_place = not speck and (not rule.lining or components.is_near(member, anatomy, anatomy_mm))
            gaps_mm[member] = max(rule.fragment_mm, adjoining_mm) if in_place else adjoining_mm
        kept = _with_fragments(components, parts, gaps_mm)
        islands += [member for member in rest if member not in kept]
    return islands


def _is_embedded(components: Components, member: int, indices: np.ndarray) -> bool:
    borders = components.borders_mm2([member], indices)
    return bool(borders[1:].max() > EMBEDDED_SHARE * borders.sum())


def _parts_of_other_anatomy(
    components: Components, rule: IslandRule, parts: list[int], rest: list[int], hosts: list[int], anatomy_mm: float
) -> list[int]:
    """What lies on a second knee, say, that has no part of this class: its cartilage may be worn to little."""
    candidates = [member for member in rest if components.mm3[member] >= WORN_SHARE * rule.part_mm3]
    if not (candidates and hosts):
        return []
    runs = components.runs_of(parts)
    bare = components.runs_of([host for host in hosts if not components.is_near(host, runs, anatomy_mm)])
    return [member for member in candidates if components.is_near(member, bare, max(anatomy_mm, rule.fragment_mm))]


def _with_fragments(components: Components, parts: list[int], gaps_mm: dict[int, float]) -> set[int]:
    """The parts, and the fragments that lie within their gap of one, or of such a fragment."""
    kept, fresh = set(parts), parts
    while fresh:
        runs = components.runs_of(fresh)
        fresh = [m for m, gap_mm in gaps_mm.items() if m not in kept and components.is_near(m, runs, gap_mm)]
        kept.update(fresh)
    return kept
