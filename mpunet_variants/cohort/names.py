"""What a file's path says: whose scan it is, and whether it holds an image or labels.

Everything here follows from one path alone. `sorting` settles what that leaves open.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from mpunet_variants.support.columns import ROLE_OF_WORD, normal_text

IMAGE_WORDS = r"images?|imgs?|imaging|scans?|volumes?|raw|rawdata"
_LABEL_NOUNS = r"labels?(?:[_\-. ]?(?:all|map))?|lbl|segs?|segm|dseg|segmentations?|gt|ground[_\-. ]?truth|annotations?"
LABEL_WORDS = rf"{_LABEL_NOUNS}|\d(?:st|nd|rd|th)(?:ho|_manual)|manual\d*"  # and those that number a rater
MASK_WORDS = r"masks?|msk|fov"
# Folders and file names that say nothing of the case.
PLAIN_WORDS = r"anat|data|dicoms?|dcm|nifti|nii|nrrd|ct|mri?|derivatives"
# Fewer than in a table's role column: a folder named `dev` need not be a split.
_ROLE_FOLDERS = ("train", "training", "val", "valid", "validation", "test", "testing")
ROLE_OF_FOLDER = {word: ROLE_OF_WORD[word] for word in _ROLE_FOLDERS}
ROLE_OF_ENDING = {"ts": "test", "va": "validation", "val": "validation"}  # as in imagesTs; imagesTr is split anew
BIDS_FOLDERS = {"anat", "dwi", "func", "fmap", "perf", "pet"}

_SEPARATOR = r"[_\-. ]"
_KIND_FOLDER = re.compile(
    rf"(?:(?P<image>{IMAGE_WORDS})|(?P<labels>{LABEL_WORDS})|(?P<mask>{MASK_WORDS}))(?P<role>tr|ts|val?)?",
    re.IGNORECASE,
)
_KIND_WORD = re.compile(
    rf"(?<![a-z])(?:{IMAGE_WORDS}|{LABEL_WORDS}|{MASK_WORDS}|training|test|pred|prediction|dicom)(?![a-z])"
)
_PLAIN = re.compile(rf"{IMAGE_WORDS}|{LABEL_WORDS}|{MASK_WORDS}|{PLAIN_WORDS}", re.IGNORECASE)
# A name made only of words that say what a file or folder holds, not whose it is.
_CONTRASTS, _OTHER_CONTENT = r"t[12]w?|t1ce|flair|dess", r"vol|labelmaps|dsegs|truth|manual|(?:images|labels)t[rs]"
_CONTENT = "|".join([IMAGE_WORDS, _LABEL_NOUNS, MASK_WORDS, PLAIN_WORDS, _CONTRASTS, _OTHER_CONTENT, *ROLE_OF_WORD])
KIND_OF_CONTENT = re.compile(rf"(?:(?:{_CONTENT})(?:[\W_]+|$))+", re.IGNORECASE)
_BIDS_SUFFIXES = re.compile(r"(?:_[a-zA-Z0-9]+)+$")
# Python keeps the bytes of a name that is not UTF-8 as surrogates, which cannot be printed or saved.
_LATIN_1 = {0xDC00 + byte: byte for byte in range(0x80, 0x100)}


def printable(name: str) -> str:
    return normal_text(name.translate(_LATIN_1))


def bare_name(name: str) -> str:
    """A name without the words that say what kind of file it is.

    >>> [bare_name(name) for name in ("21_manual1", "K0_label_all", "volume-7", "label0001", "segment_3")]
    ['21', 'k0', '7', '0001', 'segment_3']
    """
    return re.sub(rf"{_SEPARATOR}+", "_", _KIND_WORD.sub("_", name.casefold())).strip("_")


def split_contrast(name: str) -> tuple[str, str]:
    """A name without its last word, and that word in lower case.

    >>> split_contrast("GLI-01-T1c"), split_contrast("k_01")
    (('GLI-01', 't1c'), ('k_01', ''))
    """
    match = re.fullmatch(rf"(.+){_SEPARATOR}([a-zA-Z][a-zA-Z0-9]*)", name)
    return (match[1], match[2].lower()) if match else (name, "")


@dataclass(frozen=True)
class Found:
    """A scan's file or DICOM folder, with the folders that lead to it from the one that was searched."""

    path: Path
    folders: tuple[str, ...]
    stem: str
    is_segmentation: bool = False  # its format holds nothing else
    holds_labels: bool | None = None  # by its voxels, where those were read
    alias: str = ""  # the name that its neighbours call for

    @cached_property
    def name(self) -> str:
        """The folders and the file's name joined with `_`, without what repeats or says nothing of the case.

        >>> paths = "001/001_ED", "case_7/imaging", "imagesTr/a/b", "sub-01/ses-2/anat/sub-01_ses-2_T1w", "image"
        >>> [Found(Path(), tuple(path.split("/")[:-1]), path.split("/")[-1]).name for path in paths]
        ['001_ED', 'case_7', 'a_b', 'sub-01_ses-2', 'image']
        """
        if self.alias:
            return self.alias
        if self.folders[-1:] == ("anat",) and self.stem.startswith("sub-"):
            return _BIDS_SUFFIXES.sub("", self.stem)  # its entities hold all that its folders do
        name = "" if _PLAIN.fullmatch(self.stem) else self.stem
        for folder in reversed(self.folders):
            says_nothing = (
                _PLAIN.fullmatch(folder) or _KIND_FOLDER.fullmatch(folder) or folder.lower() in ROLE_OF_FOLDER
            )
            if not says_nothing and not re.search(rf"(?<![^\W_]){re.escape(folder)}(?![^\W_])", name, re.IGNORECASE):
                name = f"{folder}_{name}" if name else folder
        return name or self.stem

    @property
    def pattern(self) -> str:
        """The same for paths that differ only in their numbers, and in their cases' folders."""
        stem = self.stem.replace(self.folders[-1], "") if self.folders else self.stem
        return re.sub(r"\d+", "0", stem)

    @property
    def session(self) -> str:
        """BIDS's subject and session; empty for other names."""
        match = re.match(r"sub-[^_]+(_ses-[^_]+)?", self.stem)
        return match[0] if match else ""

    @cached_property
    def _kind_folder(self) -> tuple[int, re.Match[str]] | None:
        """The first folder that names labels or masks; failing that, images."""
        named = [(depth, match) for depth, name in enumerate(self.folders) if (match := _KIND_FOLDER.fullmatch(name))]
        return min(named, key=lambda item: bool(item[1]["image"]), default=None)

    @property
    def role(self) -> str:
        ending = (self._kind_folder[1]["role"] or "").lower() if self._kind_folder else ""
        roles = (ROLE_OF_FOLDER.get(folder.lower()) for folder in self.folders)
        return ROLE_OF_ENDING.get(ending) or next(filter(None, roles), "")

    @cached_property
    def evidence(self) -> "Evidence":
        depth, folder = self._kind_folder or (0, None)
        # At the top, under train/ and the like, or anywhere else.
        depth = depth if all(name.lower() in ROLE_OF_FOLDER for name in self.folders[:depth]) else 2
        if folder and folder["labels"]:
            return Evidence("labels", 0 if folder[0].lower().startswith("labels") else 1, depth)
        if folder and folder["mask"]:
            return Evidence("mask", 3, depth)
        if self.holds_labels is not False:
            # Tools put their word at either end of a name. Elsewhere, it counts once the voxels agree.
            has_word = _has_word if self.holds_labels else _has_word_at_an_end
            if self.is_segmentation or has_word(self.stem, LABEL_WORDS):
                return Evidence("labels", 2, 0)
            if self.holds_labels or has_word(self.stem, MASK_WORDS):
                return Evidence("mask", 4, 0)
        if self.is_in_images:
            return Evidence("image", 0, depth)
        return Evidence("image", 2 if "derivatives" in self.folders else 1, 0)

    @property
    def is_image(self) -> bool:
        return self.evidence.kind == "image"

    @property
    def has_label_word(self) -> bool:
        return _has_word(self.stem, f"{LABEL_WORDS}|{MASK_WORDS}|roi|pred|prediction")

    @property
    def is_filed_as_labels(self) -> bool:
        return self.is_segmentation or bool(self._kind_folder and not self._kind_folder[1]["image"])

    @property
    def is_in_images(self) -> bool:
        return bool(self._kind_folder and self._kind_folder[1][0].lower().startswith("image"))


@dataclass(frozen=True)
class Evidence:
    """What a file is taken for. Of several sets of files of one kind, that with the lowest `rank` counts."""

    kind: str  # image, labels or mask
    doubt: int
    depth: int

    @property
    def rank(self) -> tuple[int, int]:
        return self.doubt, self.depth


def _has_word(stem: str, words: str) -> bool:
    words_apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem)
    return bool(re.search(rf"(?<![a-z])(?:{words})(?![a-z])", words_apart.lower()))


def _has_word_at_an_end(stem: str, words: str) -> bool:
    return bool(re.search(rf"^(?:{words})(?![a-z])|(?<![a-z])(?:{words})$", stem.lower()))
