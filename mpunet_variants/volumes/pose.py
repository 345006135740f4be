"""A scan can be shown to the networks mirrored or turned, so that it lies as their training scans did."""

from typing import NamedTuple

import numpy as np


class Pose(NamedTuple):
    mirrored: bool = False  # from left to right
    turns: int = 0  # quarter turns of the stored slices, in their plane

    def matrix(self, normal: np.ndarray) -> np.ndarray:
        """What it does to a view's axes, where `normal` is that of the stored slices.

        >>> Pose(turns=1).matrix(np.array([0, 0, 1])).tolist()
        [[0, -1, 0], [1, 0, 0], [0, 0, 1]]
        """
        quarter = np.outer(normal, normal) + np.cross(np.eye(3, dtype=int), normal)
        return np.asarray(np.diag([-1 if self.mirrored else 1, 1, 1]) @ np.linalg.matrix_power(quarter, self.turns))


UPRIGHT = Pose()
