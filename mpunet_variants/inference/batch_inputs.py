"""The scans of a batch, and their case names."""

from contextlib import suppress
from pathlib import Path

from mpunet_variants.cohort.discovery import (
    CHANNEL_SUFFIX,
    by_name,
    images_at,
    with_channels_grouped,
    with_contrasts_grouped,
)
from mpunet_variants.errors import MpvError, raise_all
from mpunet_variants.formats.reading import open_scan
from mpunet_variants.inference.model_file import Manifest
from mpunet_variants.inference.prediction_folder import PredictionFolder
from mpunet_variants.settings.schema import Reading

Scans = dict[str, tuple[Path, ...]]


def find_scans(paths: list[Path], model: Manifest, options: Reading, output: Path, failures: list[str]) -> Scans:
    """A path that gives no scan joins `failures`. Two scans of one name are refused."""
    clashes: list[str] = []
    named = by_name(images_at(paths, failures, options.series), clashes)
    whole = [name for name, path in named.items() if not _is_channel(name, path, model, options)]
    grouped = with_contrasts_grouped(with_channels_grouped(named, whole), model.fingerprint.contrasts)
    scans = PredictionFolder(output).under_first_names(grouped, options)
    by_name(((case, scan[0]) for case, scan in scans), clashes)
    raise_all(clashes)
    return dict(scans)


def _is_channel(name: str, path: Path, model: Manifest, options: Reading) -> bool:
    """Whether a file is one of nnU-Net's case_0000, case_0001, ..., judged by itself and the model alone."""
    match, data = CHANNEL_SUFFIX.fullmatch(name), model.settings.data
    if not match:
        return False
    if data.channels > 1 or options.echo or data.echo:
        with suppress(MpvError):  # reported when the scan is read
            return open_scan(path).channels < max(data.channels, 2)
        return True
    # In case_0000 the number is all that tells cases apart; in case_7_0000 it is not.
    return model.fingerprint.channel_files or (match[2] == "0000" and match[1][-1].isdecimal())
