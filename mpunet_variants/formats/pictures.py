"""2D pictures, through Pillow. A picture is a volume of one sagittal plane, with pixels of 1 mm."""

import io
import threading
from pathlib import Path

import numpy as np
from cachetools import LRUCache, cached
from PIL import Image as Pillow
from PIL import ImageOps

from mpunet_variants.errors import MpvError, ScanError
from mpunet_variants.formats.source import Source
from mpunet_variants.support.files import digest_files
from mpunet_variants.volumes.grid import Grid

FORMATS = ("PNG", "JPEG", "TIFF", "GIF", "BMP", "PPM")
MAX_PIXELS = 2**27
HELD_BYTES = 128 * 2**20  # of decoded pictures, between opening and loading
# Stored as (column, row, plane). The sagittal view then sees the picture upright.
PIXEL_TO_WORLD = np.array([[0.0, 0, 1, 0], [1, 0, 0, 0], [0, -1, 0, 0], [0, 0, 0, 1]])
JPEG_RINGING = 80  # grey levels by which compression can move black or white
MOST_GREYS = 16  # in labels that also have white; more are a blurred edge


def open_picture(path: Path) -> Source:
    """A picture's header does not tell grey from colour, so this decodes it."""
    picture = _decoded(path)
    columns, rows, _, channels = _pixels(picture).shape
    return Source(
        (path,),
        Grid((columns, rows, 1), PIXEL_TO_WORLD),
        channels,
        True,
        lambda: _pixels(_decoded(path)),
        load_picture_labels=lambda: _labels(path),
        label_colours=_palette_labels(picture)[1] if _has_colour_palette(picture) else {},
    )


def _held_size(picture: Pillow.Image) -> int:
    return picture.width * picture.height * (1 if picture.mode in ("1", "L", "P") else 4)


@cached(LRUCache(HELD_BYTES, _held_size), key=lambda path: digest_files([path]), lock=threading.Lock())
def _decoded(path: Path) -> Pillow.Image:
    too_large = ScanError(f"has more pixels than the limit of {MAX_PIXELS:,}. Cut it into parts.")
    try:
        with Pillow.open(path, formats=FORMATS) as picture:
            if picture.width * picture.height > MAX_PIXELS:
                raise too_large
            if picture.format != "MPO" and getattr(picture, "is_animated", False):  # a camera's MPO adds previews
                raise ScanError("has several pages or frames, but one picture was expected. Save a stack as NIfTI.")
            picture.load()
            ImageOps.exif_transpose(picture, in_place=True)
            return picture
    except Pillow.DecompressionBombError:
        raise too_large from None


def _pixels(picture: Pillow.Image) -> np.ndarray:
    """Return (columns, rows, 1, channels), without transparency. Grey has one channel however it is stored."""
    plain = Pillow.getmodebase(picture.mode) == "L" and picture.mode != "LA"
    pixels = np.atleast_3d(np.asarray(picture if plain or picture.mode == "RGB" else picture.convert("RGB")))
    pixels = pixels != 0 if picture.mode == "1" else pixels  # Pillow's true is the byte 255
    return (pixels[..., :1] if _is_grey(pixels) else pixels).swapaxes(0, 1)[:, :, None]


def _is_grey(colours: np.ndarray) -> bool:
    return all(np.array_equal(colours[..., 0], colours[..., other]) for other in range(1, colours.shape[-1]))


def _has_colour_palette(picture: Pillow.Image) -> bool:
    """A colour palette only shows the classes. A grey one holds them, in whichever order its writer chose."""
    return picture.mode == "P" and not _is_grey(np.reshape(picture.getpalette() or (), (-1, 3)))


def _palette_labels(picture: Pillow.Image) -> tuple[np.ndarray, dict[int, str]]:
    """The label of each palette index, and each label's colour. Black is the background, wherever it stands."""
    palette, counts = bytes(picture.getpalette() or ()).ljust(768, b"\0"), picture.histogram()
    colours = {index: "#" + palette[3 * index : 3 * index + 3].hex() for index in range(256) if counts[index]}
    labels = np.arange(256, dtype=np.uint8)
    black = [index for index, colour in colours.items() if colour == "#000000"]
    on_white = colours.get(0) == "#ffffff" and counts[0] == max(counts)
    if black and black[0] and palette[:3] != bytes(3) and not on_white:
        labels[black], labels[0] = 0, black[0]
    return labels, {int(labels[index]): colour for index, colour in colours.items() if labels[index]}


def _labels(path: Path) -> np.ndarray:
    picture = _decoded(path)
    if _has_colour_palette(picture):
        return np.asarray(_palette_labels(picture)[0][np.asarray(picture).T[:, :, None]])
    pixels = _pixels(picture)
    if pixels.shape[3] > 1:
        raise ScanError("is in colour. Are images and labels swapped? Save labels as grey, 1-bit or palette pictures.")
    if picture.format in ("JPEG", "MPO"):
        unsure = np.mean((pixels > JPEG_RINGING) & (pixels < 255 - JPEG_RINGING))
        if unsure > 0.01 * np.mean(pixels > 127) or 0 < pixels.max() < 128:
            raise ScanError("is a JPEG with greys, whose compression has mixed the labels. Save them as PNG.")
        return np.where(pixels > 127, np.uint8(255), np.uint8(0))
    if pixels.dtype == np.uint8 and pixels.max() == 255 and (greys := len(np.unique(pixels))) > MOST_GREYS:
        raise ScanError(
            f"has {greys} greys between black and white. Are images and labels swapped? "
            "If the labels were resized, do that by nearest neighbour."
        )
    return pixels.astype(np.uint8) if pixels.dtype == bool else pixels


def png_bytes(pixels: np.ndarray) -> bytes:
    """A one-channel PNG of (columns, rows, 1) values, in 8 or 16 bits."""
    if pixels.dtype.itemsize > 2:
        raise MpvError(f"A PNG cannot hold the label {pixels.max()}. Train with labels below 65,536.")
    file = io.BytesIO()
    Pillow.fromarray(np.ascontiguousarray(pixels[:, :, 0].T)).save(file, "PNG", compress_level=1)
    return file.getvalue()
