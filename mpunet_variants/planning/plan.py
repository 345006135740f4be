"""Deduce every setting from the training and validation scans."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mpunet_variants.cohort.properties import CaseProperties
from mpunet_variants.errors import MpvError
from mpunet_variants.networks.registry import network_settings
from mpunet_variants.planes.views import THICK_RATIO, fast_views
from mpunet_variants.planning.ct_window import ct_window
from mpunet_variants.planning.paper_presets import knee_recipe, retina_recipe
from mpunet_variants.planning.sides import has_handedness, has_sided_class
from mpunet_variants.planning.sizes import FEW_SCANS, SMALL_SIDE, size_for
from mpunet_variants.settings.config_file import overridden
from mpunet_variants.settings.schema import Data, Network, Settings
from mpunet_variants.volumes.volume import IGNORED

SEARCH_FROM_PIXELS = 2e6  # in one view; below this a dense pass takes under a second
SEARCH_BELOW_SHARE = 0.15  # of foreground; above this the region is most of the scan
BLOCK_PIXELS = 4
AXIAL = 0, 0, 1
SYNTHESIS_SIDE = 256  # pixels across a scan, at most
THIN_PIXELS = 4.5  # in a picture, structures narrower than this need the full resolution
WIDE_PIXELS = 24  # and those wider are organs, which need a wide receptive field and always lie the same way up
DETAIL_WIDTHS = 4  # a median over this many widths passes over the widest structure
# Pseudo-labels are only as good as the labels behind them, so with few, those of validation must join early.
EARLY_VALIDATION = 0.8
FEW_PIXELS = 5e5  # in a picture: further passes then cost little


def make_plan(
    scans: list[CaseProperties],
    data: Data,
    *,
    core: str,
    preset: str,
    views: int | None,
    seed: int,
    overrides: Mapping[str, Any],
    has_pool: bool = False,
) -> Settings:
    """The same scans and arguments give the same plan on every machine."""
    values = _planned_values(scans, data, core, preset, views, seed)
    if has_pool and preset == "fast" and len(scans) < FEW_SCANS:
        values["training"]["last_phase"] = EARLY_VALIDATION
    values["network"] = network_settings(core, preset, values.get("network")).model_dump()
    if "augmentation.mirror" in overrides:  # whoever sets it has said what the sides mean
        values.get("search", {}).pop("sides", None)
    values["planes"]["views"] = (values["planes"]["views"].round(6) + 0).tolist()
    values["planes"] |= {name: _tidy(values["planes"][name]) for name in ("pixel_mm", "step_mm")}
    return overridden({"preset": preset, "seed": seed, "data": data.model_dump(), **values}, overrides)


def plain_network(scans: list[CaseProperties], data: Data, preset: str) -> Network:
    """The size of the plain U, from which every architecture's follows. The papers' own sizes need none."""
    planned = _planned_values(scans, data, Network().core, "fast" if preset == "paper" else preset, None, 0)
    network: Network = planned["network"]
    return network


def _planned_values(
    scans: list[CaseProperties], data: Data, core: str, preset: str, views: int | None, seed: int
) -> dict[str, Any]:
    spacings = np.array([scan.grid.spacing for scan in scans])
    extents = np.array([scan.grid.extent_mm for scan in scans])
    if scans[0].grid.is_picture:
        return _pictures(scans, np.median(spacings, axis=0), views, data, preset, core)
    if preset == "paper":
        return knee_recipe(spacings, extents, views or 6, seed)
    if preset == "synthesis":
        return _synthesis(scans, views, data)
    return _fast(scans, views, data)


def _typical(scans: list[CaseProperties]) -> tuple[float, float, float]:
    """The median pixel of the finest planes, distance between those planes, and side of a scan, in mm."""
    spacing = np.median([np.sort(scan.grid.spacing) for scan in scans], axis=0)
    extent = np.median([np.sort(scan.grid.extent_mm) for scan in scans], axis=0)
    return float(np.sqrt(spacing[:2].prod())), float(spacing[2]), float(np.sqrt(extent[1:].prod()))


def _fast(scans: list[CaseProperties], views: int | None, data: Data) -> dict[str, Any]:
    pixel_mm, step_mm, side_mm = _typical(scans)
    thick, small = step_mm >= THICK_RATIO * pixel_mm, side_mm / pixel_mm <= SMALL_SIDE
    step_mm = step_mm if thick else min(step_mm, 2 * pixel_mm)
    pixels = np.median([scan.grid.extent_mm.prod() for scan in scans]) / (pixel_mm**2 * step_mm)
    foreground = np.median([_foreground_share(scan, data) for scan in scans])
    is_sparse = bool(pixels > SEARCH_FROM_PIXELS and foreground < SEARCH_BELOW_SHARE)
    # Telling sides takes a localiser, which only a large scan has anyway.
    sides = has_handedness(scans, data.classes, beyond_doubt=not is_sparse) and not data.names_a_side
    localised = sides or is_sparse
    size = size_for(
        side_mm / pixel_mm, [mm / pixel_mm for mm in _widths_mm(scans, data)], len(scans), localised=is_sparse
    )
    coarsest = int(np.bincount([scan.grid.spacing.argmax() for scan in scans]).argmax())
    planes = {
        "views": fast_views(views or (1 if thick else 9 if small else 3), coarsest if thick else 0),
        "pixel_mm": pixel_mm,
        "step_mm": step_mm,
        "context": 1 if thick else 3,
        "crop": size.crop,
        "stored_slices": thick,
        "try_turns": thick,
        "spins": size.spins if thick else (),
        "window": ct_window(scans, data),
    }
    return {
        "planes": planes,
        "network": size.network,
        "augmentation": size.augmentation
        | {"wrong_priors": 0.4, "mirror": not (sides or has_sided_class(scans, data.classes))},
        "training": size.training
        | {"remove_islands": True, "quantise": True, "drop_views": small and not thick and not views},
        "search": {"block_mm": _tidy(BLOCK_PIXELS * pixel_mm) if localised else None, "sides": sides},
    }


def _widths_mm(scans: list[CaseProperties], data: Data) -> list[float]:
    """The median of each class that occurs."""
    widths = [dict(zip(scan.values, scan.widths_mm, strict=True)) for scan in scans]
    return [float(np.median(own)) for value in data.classes if (own := [w[value] for w in widths if value in w])]


def _synthesis(scans: list[CaseProperties], views: int | None, data: Data) -> dict[str, Any]:
    """With no contrast to go by, a network must know a structure by its surroundings: it sees most of each slice."""
    pixel_mm, step_mm, side_mm = _typical(scans)
    pixel_mm = max(pixel_mm, side_mm / SYNTHESIS_SIDE)
    crop = max(32, 32 * round(0.75 * side_mm / pixel_mm / 32))
    planes = {
        "views": fast_views(views or 3),
        "pixel_mm": pixel_mm,
        "step_mm": max(pixel_mm, min(step_mm, 2 * pixel_mm)),
        "context": 1,
        "crop": crop,
        "views_by_scan": True,
        "whole_slices": True,
        "scale_by_signal": True,
    }
    levels = int(np.clip(np.log2(crop) - 2, 3, 5))
    return {
        "planes": planes,
        "network": Network(stem=2, width=32, max_width=96, levels=levels),
        "augmentation": {"mirror": not has_sided_class(scans, data.classes), "posed": 1},
        "synthesis": {"share": 1, "small_crops": 0.4, "thick_mm": (round(4 * pixel_mm, 2), round(10 * pixel_mm, 2))},
        "training": {"minutes": 60, "batch_size": 6, "last_phase": 0, "remove_islands": True, "quantise": True},
    }


def _pictures(
    scans: list[CaseProperties], spacing: np.ndarray, views: int | None, data: Data, preset: str, core: str
) -> dict[str, Any]:
    if (views or 1) > 1:
        raise MpvError(f"A picture has one view, so --views cannot be {views}.")
    if preset == "synthesis":
        raise MpvError("The preset 'synthesis' makes volumes of MRI, but these are pictures. Use another preset.")
    flat = scans[0].grid.flat_axis
    pixel_mm = float(np.sqrt(np.delete(spacing, flat).prod()))
    planes = {"views": fast_views(1, flat), "pixel_mm": pixel_mm, "step_mm": pixel_mm, "context": 0, "pictures": True}
    if preset == "paper":
        return retina_recipe(planes, core)
    # Of a band with this area and outline, in pixels. Pixel edges overstate a length by 4 / pi.
    width = 8 / np.pi * sum(sum(scan.counts) for scan in scans) / max(1, sum(scan.outline for scan in scans))
    stem = 1 if width < THIN_PIXELS else 2 if width < WIDE_PIXELS else 4
    sided = has_sided_class(scans, data.classes)
    fixed_orientation = width >= WIDE_PIXELS or sided
    pixels = np.median([scan.grid.size for scan in scans])
    planes |= {
        "crop": {1: 64, 2: 96, 4: 192}[stem],
        "passes": 1 if fixed_orientation else 4 if pixels < FEW_PIXELS else 2,
    }
    planes |= {"detail_radius": None if stem == 4 else int(DETAIL_WIDTHS * max(width, 3))}
    return {
        "planes": planes,
        "network": Network(stem=stem, width=32, levels=5) if stem == 4 else Network(stem=stem),
        "augmentation": {"quarter_turns": not fixed_orientation, "mirror": not sided, "intensity": 0.3},
        "training": {"minutes": 20, "batch_size": 4 if stem == 2 else 6},
    }


def _foreground_share(scan: CaseProperties, data: Data) -> float:
    return sum(n for value, n in zip(scan.values, scan.counts, strict=True) if value in data.classes) / scan.grid.size


def localiser_settings(settings: Settings) -> Settings:
    """The localiser is trained like the main network, as a small U with one view."""
    block_mm, planes = settings.search.block_mm, settings.planes
    assert block_mm
    # To tell the side, it must see from left to right, and far.
    sides = settings.tells_sides
    views = [AXIAL] if sides and not planes.stored_slices else planes.views[:1]
    return Settings.model_validate(
        {
            "seed": settings.seed,
            "data": {
                "channels": settings.data.channels,
                "classes": dict(enumerate(settings.data.classes.values(), 1)),
                "ignore_label": IGNORED,
            },
            "network": {"width": 16, "max_width": 48, "levels": 3, "stem": 2},
            "planes": {
                "views": views,
                "pixel_mm": block_mm,
                "step_mm": max(block_mm, planes.step_mm),
                "context": min(2, planes.context),
                "crop": 64 if sides else 40,
                "stored_slices": planes.stored_slices,
            },
            "augmentation": settings.augmentation.model_dump(include={"mirror", "scanner"}),
            "training": {"foreground": 0.6, "batch_size": 4 if sides else 8, "learning_rate": 0.008},
        }
    )


def _tidy(value: float) -> float:
    return float(f"{value:.6g}")
