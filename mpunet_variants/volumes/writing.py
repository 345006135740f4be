"""Write results on their input's grid."""

from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip

from mpunet_variants.volumes.grid import Grid
from mpunet_variants.volumes.source import Source

GEOMETRY_FIELDS = (
    *("qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def nifti_bytes(voxels: np.ndarray, like: Source | Grid) -> bytes:
    """A .nii.gz file of `voxels`, (x, y, z[, channels]) in the stored order of `like`.

    A NIfTI input's qform, sform and codes are copied bit for bit, and nothing else of its header.
    """
    original = like.nifti_header if isinstance(like, Source) else None
    grid = like.grid if isinstance(like, Source) else like
    kind: Any = nib.Nifti2Image if isinstance(original, nib.Nifti2Header) else nib.Nifti1Image
    if original is not None and voxels.ndim == 3:
        voxels = voxels.reshape(original.get_data_shape()[:3], order="F")
    image = kind(voxels, None, dtype=voxels.dtype)
    header = image.header
    if original is not None:
        for name in GEOMETRY_FIELDS:
            header[name] = original[name]
        header["pixdim"][:4] = original["pixdim"][:4]
    else:
        header.set_xyzt_units("mm")
        header["pixdim"][1:4] = grid.spacing
        if isinstance(like, Grid) or like.oriented:
            header.set_sform(grid.voxel_to_world, "scanner")
            if np.allclose(grid.directions * grid.spacing, grid.voxel_to_world[:3, :3], atol=1e-4):
                header.set_qform(grid.voxel_to_world, "scanner")  # a qform cannot hold a shear
    return bytes(igzip.compress(image.to_bytes(), compresslevel=1, mtime=0))
