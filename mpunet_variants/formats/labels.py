"""Open label maps: plain ones, named segments and one mask for each structure. Renumber and fit them to a scan."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import reduce
from pathlib import Path

import numpy as np

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.formats.headers import COPY_HEADER, has_identity_affine
from mpunet_variants.formats.label_names import plain, renumbering, structure_names
from mpunet_variants.formats.reading import errors_about, open_file, split_name
from mpunet_variants.formats.segments import segments_source
from mpunet_variants.formats.source import Source
from mpunet_variants.support.console import listed, warn
from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.volume import LabelMap

WHITES = frozenset({1, 255})  # in a 1-bit picture, and in an 8-bit one


def open_labels(
    paths: Path | Sequence[Path],
    orientation: str | None = None,
    *,
    case: str = "",
    classes: Mapping[int, str] | None = None,
    relabel: Mapping[str, int] | None = None,
) -> Source:
    """Read the header of a label map, or of one mask for each structure.

    Masks are named after their files, without the `case`. A lone file is a mask if it is named after one of `classes`.
    `relabel` gives new values to stored values, or to names.
    """
    paths, classes = [paths] if isinstance(paths, Path) else paths, classes or {}
    sources = [open_file(path, orientation) for path in paths]
    names = structure_names([split_name(path.name)[0] for path in paths], [path.parent.name for path in paths], case)
    source, known = sources[0], {plain(name) for name in (*classes.values(), *(relabel or ())) if not name.isdecimal()}
    if len(sources) > 1 or (len(known) > 1 and plain(names[0]) in known and not source.label_names):
        source = _merged(sources, names)
    elif known & set(source.label_colours.values()):
        source = replace(source, label_names=source.label_colours)
    return relabelled(source, relabel, classes) if relabel else source


def _merged(masks: list[Source], names: list[str]) -> Source:
    """One label map of several masks, numbered in the order of their names."""
    if len({plain(name) for name in names}) < len(names):
        raise MpvError(f"{listed(mask.path for mask in masks)} do not each name another structure. Rename them.")
    by_name = dict(sorted(zip(names, masks, strict=True), key=lambda pair: plain(pair[0])))
    first = reduce(widened, by_name.values())
    fitted = [on_grid_of(mask, first) for mask in by_name.values()]

    def read_masks() -> Iterator[tuple[int, np.ndarray]]:
        for value, mask in enumerate(fitted, 1):
            labels = load_labels(mask)
            if len(labels.values) > 2:
                raise ScanError(
                    f"is read as one of the masks, one for each structure, but {mask.path.name} holds the labels "
                    f"{listed(labels.values[1:].tolist())}. Give either one label map, or masks of one value each."
                )
            yield value, first.grid.from_canonical(labels.indices > 0)

    files = tuple(file for mask in by_name.values() for file in mask.files)
    notes = tuple(note for mask in masks for note in mask.notes)
    return _like(first, segments_source(files, first.grid, dict(enumerate(by_name, 1)), read_masks, notes))


def _like(original: Source, segments: Source) -> Source:
    return replace(
        segments,
        oriented=original.oriented,
        is_segmentation_file=original.is_segmentation_file,
        is_step_assumed=original.is_step_assumed,
        nifti_header=original.nifti_header,
        states_other_unit=original.states_other_unit,
        load_picture_labels=segments.load if original.is_picture_file else None,
    )


def relabelled(source: Source, relabel: Mapping[str, int], classes: Mapping[int, str]) -> Source:
    wanted = {plain(old): new for old, new in relabel.items()}
    if not source.label_names:
        table = {int(old): new for old, new in relabel.items() if old.lstrip("-").isdecimal()}

        def renumbered(stored: np.ndarray) -> np.ndarray:
            labels = LabelMap.from_array(stored, source.grid)
            labels = labels.renumbered({value: table.get(value, value) for value in labels.values.tolist()})
            return labels.to_array(source.grid)[..., None]

        return replace(_changed(source, renumbered), relabelled=tuple(sorted(table.items()))) if table else source
    for value, name in source.label_names.items():
        if str(value) in relabel and plain(name) not in wanted:
            raise MpvError(
                f"{source.path} names its labels ({listed(source.label_names.values())}), so their numbers do not "
                f"count. Relabel them by name, as in --relabel '{name}={relabel[str(value)]}'."
            )
    stored_names = tuple(source.label_names.values())
    # A named label takes the name of the class that it is given to.
    names = {
        value: classes.get(wanted[plain(name)], name) if plain(name) in wanted else name
        for value, name in source.label_names.items()
        if wanted.get(plain(name)) != 0
    }
    first_of = {name: value for value, name in reversed(names.items())}
    table = {value: first_of[names[value]] if value in names else 0 for value in source.label_names}
    changes = tuple((old, new) for old, new in table.items() if old != new)
    if not changes:
        return replace(source, label_names=names, stored_names=stored_names)

    def masks() -> Iterator[tuple[int, np.ndarray]]:
        for layer in _layers(source):
            for old in np.unique(layer).tolist():
                if table.get(old):
                    yield table[old], layer.reshape(source.grid.shape) == old

    kept = {value: name for name, value in first_of.items()}
    segments = segments_source(source.files, source.grid, kept, masks, source.notes)
    return replace(_like(source, segments), relabelled=changes, stored_names=stored_names)


def warn_of_unused_names(relabel: Mapping[str, int], sources: Iterable[Source]) -> None:
    """A name in `relabel` that no file has is likely to be misspelt."""
    names = {plain(name): name for source in sources for name in source.stored_names or source.label_names.values()}
    if unused := [old for old in relabel if not old.lstrip("-").isdecimal() and plain(old) not in names]:
        found = f"only {listed(sorted(names.values()), 30)}" if names else "nor any other name"
        warn(f"--relabel names {listed(unused)}, but no file has a label of that name, {found}.")


def _changed(source: Source, change: Callable[[np.ndarray], np.ndarray]) -> Source:
    """The source with `change` applied to whatever it loads as labels."""
    picture, layers = source.load_picture_labels, source.load_layers
    return replace(
        source,
        load=lambda: change(source.load()),
        load_picture_labels=(lambda: change(picture())) if picture else None,
        load_layers=(lambda: [change(layer) for layer in layers()]) if layers else None,
    )


def _layers(source: Source) -> list[np.ndarray]:
    return source.load_layers() if source.load_layers else [(source.load_picture_labels or source.load)()]


def load_labels(source: Source, classes: Mapping[int, str] | None = None, ignore: int | None = None) -> LabelMap:
    """Load a label map with the values of `classes`.

    Named labels get the values that their names have there. The white of a black-and-white picture, 1 or 255 by
    the file's bit depth, becomes whichever of the two is the only class, unless one of them is the `ignore` label.
    """
    labels = load_layers(replace(source, load_layers=None), classes)[0]
    wanted = [value for value in classes or () if value]
    found = labels.values[1:].tolist()
    if labels.grid.is_picture and found and wanted and shared_white([found, wanted], ignore):
        return replace(labels, values=np.array([0, *wanted]))
    return labels


def white_value(sources: Iterable[Source], ignore: int | None) -> int | None:
    """The one value of white, if all these label files are black-and-white pictures. See `shared_white`."""

    def values(source: Source) -> list[int] | None:
        with suppress(MpvError):  # whoever needs this file's labels reports it
            return load_labels(source).values[1:].tolist() if source.is_picture_file else None
        return []

    return shared_white(map(values, sources), ignore)


def shared_white(values_by_file: Iterable[list[int] | None], ignore: int | None) -> int | None:
    """White's value among files with these foreground values: 1 or 255, and 255 where both occur.

    None if any file has other values or is a volume (given as None), if all are black, or if white is ignored.
    """
    if ignore in WHITES:
        return None
    found: set[int] = set()
    for values in values_by_file:
        if values is None or len(values) > 1 or not WHITES.issuperset(values):
            return None
        found.update(values)
    return max(found, default=None)


def load_layers(source: Source, classes: Mapping[int, str] | None = None) -> list[LabelMap]:
    """Like `load_labels`, but segments that overlap go into further label maps."""
    with errors_about(source.path):
        if source.channels > 1 and not source.load_picture_labels:
            raise ScanError(f"has {source.channels} channels, but labels have one. Merge them into one label map.")
        layers = [LabelMap.from_array(layer, source.grid) for layer in _layers(source)]
        if not (classes and source.label_names):
            return layers
        if nameless := {value for layer in layers for value in layer.values[1:].tolist()} - set(source.label_names):
            raise ScanError(f"names its labels, but not {listed(sorted(nameless))}. Name them, or erase them.")
        return [layer.renumbered(renumbering(source.label_names, classes)) for layer in layers]


def on_grid_of(labels: Source, reference: Source) -> Source:
    """Labels or a mask on the reference's voxels, or a refusal. Cropped labels are filled up with background."""
    labels = _completed(labels, reference)
    if _shares_a_placeholder(labels, reference):
        return replace(labels, grid=reference.grid)
    if labels.grid.same_voxels(reference.grid):
        return labels
    if _is_cropped_from(labels, reference):
        return _on(labels, reference.grid)
    found, wanted = (
        "{} x {} pixels".format(*each.grid.shape) if each.is_picture_file else each.grid for each in (labels, reference)
    )
    remedy = "Resample the second onto the first's grid, by nearest neighbour."
    if labels.grid.shape == reference.grid.shape and any(has_identity_affine(s.grid) for s in (labels, reference)):
        remedy = f"One was saved with an identity affine: copy the other's header. {COPY_HEADER}"
    elif np.allclose(labels.grid.voxel_to_world, reference.grid.voxel_to_world, atol=1e-3):
        remedy = "If one was cropped, its header does not say where. Pad it back, or correct its origin."
    raise MpvError(
        f"{reference.path} and {labels.path} are on different grids. The first has {wanted}; "
        f"the second has {found}. {remedy}"
    )


def widened(labels: Source, other: Source) -> Source:
    """Where `labels` are cropped from another label map's lattice, they get a grid that holds both."""
    labels = _completed(labels, other)
    box = labels.grid.box_of(other.grid)
    if box is None or labels.grid.same_voxels(other.grid) or not _is_cropped_from(labels, other):
        return labels
    sides = zip(box, labels.grid.canonical.shape, strict=True)
    both = labels.grid.canonical.cropped(tuple(slice(min(0, b.start), max(side, b.stop)) for b, side in sides))
    return _on(labels, other.grid if both.same_voxels(other.grid) else both)


def _completed(labels: Source, other: Source) -> Source:
    """What a segmentation does not say of its grid is taken from another's."""
    if labels.is_segmentation_file and max(labels.grid.shape) <= 2 and not any(map(np.any, _layers(labels))):
        # Slicer saves an empty one as a single voxel, anywhere.
        return replace(_changed(labels, lambda _: np.zeros((*other.grid.shape, 1), np.uint8)), grid=other.grid)
    if not labels.is_step_assumed or other.is_step_assumed:
        return labels
    # From one of the other's slices to the next, in slices of the labels.
    step = np.abs(np.linalg.solve(labels.grid.voxel_to_world, other.grid.voxel_to_world)[2, :3]).max()
    places = np.arange(labels.grid.shape[2]) / step
    slices = np.rint(places).astype(int)
    grid = Grid(
        (*labels.grid.shape[:2], max(2, int(slices[-1]) + 1)), labels.grid.voxel_to_world @ np.diag([1, 1, step, 1])
    )

    def spread(stored: np.ndarray) -> np.ndarray:
        stored = stored.reshape(labels.grid.shape)
        used = stored.any(axis=(0, 1))
        if (np.abs(places - slices)[used] > 0.1).any():
            raise ScanError("has frames between its image's slices. Check that the two belong together.")
        result = np.zeros(grid.shape, stored.dtype)
        result[:, :, slices[used]] = stored[:, :, used]
        return result[..., None]

    return replace(_changed(labels, spread), grid=grid, is_step_assumed=False)


def _shares_a_placeholder(labels: Source, reference: Source) -> bool:
    """Labels that were saved with the reference's placeholder sform, and without its pixdim, take its grid."""
    headers = [each.nifti_header for each in (labels, reference)]
    if not all(header is not None and header["sform_code"] for header in headers):
        return False
    same_sform = np.allclose(headers[0].get_sform(), headers[1].get_sform(), atol=1e-4)
    fits = np.allclose(labels.grid.spacing, 1) or np.allclose(labels.grid.spacing, reference.grid.spacing)
    return bool(same_sform and fits and labels.grid.shape == reference.grid.shape)


def _is_cropped_from(labels: Source, reference: Source) -> bool:
    box = reference.grid.box_of(labels.grid)
    if box is None or not (labels.oriented and reference.oriented) or labels.is_picture_file:
        return False
    if labels.is_segmentation_file:  # their formats crop, and say where
        return True
    # An array that was cut and saved under the old header, or under none, only seems to start at a corner.
    unmoved = np.allclose(labels.grid.voxel_to_world, reference.grid.voxel_to_world, atol=1e-3)
    inside = all(b.start >= 0 and b.stop <= side for b, side in zip(box, reference.grid.canonical.shape, strict=True))
    return inside and not unmoved and not has_identity_affine(labels.grid)


def _on(labels: Source, grid: Grid) -> Source:
    def moved(stored: np.ndarray) -> np.ndarray:
        canonical = labels.grid.to_canonical(stored.reshape(labels.grid.shape))
        result = labels.grid.moved(canonical, grid)
        if outside := np.count_nonzero(canonical) - np.count_nonzero(result):
            raise ScanError(f"has {outside} labelled voxels outside its image. Check that the two belong together.")
        return grid.from_canonical(result)[..., None]

    with errors_about(labels.path):
        return replace(_changed(labels, moved), grid=grid, nifti_header=None)
