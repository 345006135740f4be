"""A plate's thickness, as a picture and as a mesh."""

import numpy as np
from matplotlib.figure import Figure
from scipy.spatial import KDTree
from skimage.measure import marching_cubes

from mpunet_variants.morphometry.plates import Plate
from mpunet_variants.reports.figures import as_text, figure_bytes

TOP_MM = 5  # of the colour scale, unless a plate is thicker: the same for all scans, so that they can be compared
BENT = 0.12  # where more of the normals' variance than this lies off their main line, the plate is unrolled
DIRECTIONS = (("left", "right"), ("posterior", "anterior"), ("inferior", "superior"))


def mesh_bytes(plate: Plate) -> bytes:
    """A legacy VTK file of the closed surface, with a thickness at each point. Slicer reads the title's SPACE."""
    # The mask itself has a part, or blurring would wear holes where the plate is thinnest.
    inside = 0.7 * plate.smooth + np.float32(0.3) * plate.mask
    vertices, faces, *_ = marching_cubes(inside, min(0.48, 0.8 * inside.max()))  # a speck is blurred below a half
    points = plate.cutout.to_world(vertices)
    thickness = plate.thickness_map[KDTree(plate.points).query(points)[1]]
    faces = faces[:, ::-1] if np.linalg.det(plate.grid.voxel_to_world) > 0 else faces  # so that they face outwards
    parts = [
        b"# vtk DataFile Version 3.0\nthickness SPACE=RAS\nBINARY\nDATASET POLYDATA",
        b"POINTS %d float" % len(points),
        points.astype(">f4").tobytes(),
        b"POLYGONS %d %d" % (len(faces), 4 * len(faces)),
        np.insert(faces, 0, 3, axis=1).astype(">i4").tobytes(),
        b"POINT_DATA %d\nSCALARS thickness_mm float 1\nLOOKUP_TABLE default" % len(points),
        thickness.astype(">f4").tobytes(),
    ]
    return b"\n".join([*parts, b""])


def flattened(plate: Plate) -> tuple[np.ndarray, list[str]]:
    """Each face's place on a flat map in mm, and what the map's axes run towards."""
    normals, points = plate.normals, plate.points - plate.points.mean(axis=0)
    variances, lines = np.linalg.eigh(normals.T @ normals / len(normals))
    axis, across, main = lines.T
    if variances[1] < BENT:  # seen along its main normal, with the body's axes upright
        first, second = np.delete(np.eye(3), np.abs(main).argmax(), axis=0)
        axis = first - (first @ main) * main
        axis /= np.linalg.norm(axis)
        across = np.cross(main, axis) * np.sign(np.cross(main, axis) @ second)
        return np.column_stack([points @ axis, points @ across]), [_towards(axis), _towards(across)]
    axis = axis * np.sign(axis[np.abs(axis).argmax()])
    flat, turned = points @ lines[:, 1:], normals @ lines[:, 1:] @ [[0, 1], [-1, 0]]
    flat -= np.linalg.lstsq(turned, (turned * flat).sum(axis=1))[0]  # where the normals meet
    rays = flat @ [1, 1j]
    middle = np.exp(1j * np.angle((rays / abs(rays)).sum()))
    onwards = lines[:, 1:] @ [-middle.imag, middle.real]
    sign = np.sign(onwards[np.abs(onwards).argmax()])
    arc = sign * np.angle(rays / middle) * np.median(abs(rays))
    return np.column_stack([points @ axis, arc]), [_towards(axis), _towards(sign * onwards) + ", unrolled"]


def _towards(direction: np.ndarray) -> str:
    main = int(np.abs(direction).argmax())
    return f"mm towards {DIRECTIONS[main][int(direction[main] > 0)]}"


def thickness_picture(case: str, plates: dict[str, Plate]) -> bytes:
    thickest = max(np.percentile(plate.thickness_map, 99) for plate in plates.values())
    unit_mm = 10 ** np.ceil(np.log10(max(plate.scale for plate in plates.values())) - 0.5)  # 1, but for tiny joints
    top = unit_mm * max(TOP_MM, np.ceil(thickest / unit_mm))
    rows, columns = -(-len(plates) // 3), min(3, len(plates))
    figure = Figure((4 * columns + 1, 4.6 * rows))
    figure.subplots_adjust(0.8 / figure.get_figwidth(), 0.12 / rows, 0.97, 1 - 0.13 / rows, 0.3, 0.35)
    figure.suptitle(as_text(case))
    for number, (name, plate) in enumerate(plates.items(), 1):
        places, (across, up) = flattened(plate)
        cell_mm = plate.grid.spacing.max() * 1.05
        edges = [np.arange(low, high + cell_mm, cell_mm) for low, high in np.percentile(places, [0, 100], axis=0).T]
        counts, sums = (np.histogramdd(places, edges, weights=w)[0] for w in (None, plate.thickness_map))
        axes = figure.add_subplot(rows, columns, number)
        extent = (edges[0][0], edges[0][-1], edges[1][0], edges[1][-1])
        means = np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)
        shown = axes.imshow(means.T, origin="lower", extent=extent, vmin=0, vmax=top, interpolation="nearest")
        axes.set(title=as_text(name), xlabel=across, ylabel=up)
    figure.colorbar(shown, ax=figure.axes, label="thickness (mm)", fraction=0.12 / columns, pad=0.03)
    return figure_bytes(figure)
