"""Made-up DICOM files, written with pydicom alone."""

import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from helpers import blob_scan

VOXELS, LABELS, AFFINE = blob_scan(0)
LPS = np.diag([-1, -1, 1, 1])
TILTED = AFFINE @ (np.eye(4) + 0.2 * np.outer(np.eye(4)[1], np.eye(4)[2]))


def item(**tags):
    dataset = Dataset()
    for keyword, value in tags.items():
        setattr(dataset, keyword, value)
    return dataset


def decimals(values, places=6):
    return [f"{value:.{places}f}" for value in values]


def geometry(affine, index, places=6):
    lps = LPS @ affine
    spacing = np.linalg.norm(lps[:3, :2], axis=0)
    return {
        "ImagePositionPatient": decimals((lps @ [0, 0, index, 1])[:3], places),
        "ImageOrientationPatient": decimals((lps[:3, :2] / spacing).T.ravel()),
        "PixelSpacing": decimals(spacing[::-1]),
    }


def dataset_of(sop_class, pixels=None, **tags):
    defaults = {"Modality": "MR", "StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "1.2.3.4", "SeriesNumber": 4}
    dataset = item(SOPClassUID=sop_class, SOPInstanceUID=uid.generate_uid(), **defaults | tags)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    if pixels is not None:
        dataset.set_pixel_data(np.ascontiguousarray(pixels), "MONOCHROME2", 16)
    return dataset


def write(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_series(folder, voxels=VOXELS, affine=AFFINE, *, skip=(), prefix="IM", **tags):
    """One file for each slice, under names that run against the slices."""
    for k in set(range(voxels.shape[2])) - set(skip):
        dataset = dataset_of(uid.MRImageStorage, voxels[:, :, k].T, **geometry(affine, k) | tags)
        write(folder / f"{prefix}{999 - k}", dataset)
    return folder


def write_enhanced(path, echoes=(VOXELS,), affine=AFFINE, *, skip=(), places=6, first_time=5, **tags):
    """Shuffled frames, each stored with its own slope and intercept."""
    frames = [(k, echo) for k in range(echoes[0].shape[2]) if k not in skip for echo in range(len(echoes))]
    frames = np.random.default_rng(0).permutation(frames).tolist()
    pixels = np.array([(echoes[echo][:, :, k].T + 10 * k) * (1 + k % 2) for k, echo in frames], np.int16)
    shared = geometry(affine, 0)
    dataset = dataset_of(uid.EnhancedMRImageStorage, pixels, FrameOfReferenceUID="1.2.9", **tags)
    dataset.SharedFunctionalGroupsSequence = [
        item(
            PlaneOrientationSequence=[item(ImageOrientationPatient=shared["ImageOrientationPatient"])],
            PixelMeasuresSequence=[item(PixelSpacing=shared["PixelSpacing"], SliceThickness=1)],
        )
    ]
    dataset.PerFrameFunctionalGroupsSequence = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=geometry(affine, k, places)["ImagePositionPatient"])],
            PixelValueTransformationSequence=[item(RescaleSlope=1 / (1 + k % 2), RescaleIntercept=-10 * k)],
            MREchoSequence=[item(EffectiveEchoTime=first_time + 7 * echo)],
        )
        for k, echo in frames
    ]
    return write(path, dataset)
