"""Compile loops with numba."""

from collections.abc import Callable
from typing import Any

from numba import njit


def kernel(function: Callable[..., Any], *, fastmath: bool = True) -> Any:
    """Release the GIL, so that threads can share the work, and keep the machine code for the next run."""
    try:
        return njit(cache=True, nogil=True, fastmath=fastmath)(function)
    except RuntimeError:  # neither the installation nor the home folder can be written to
        return njit(nogil=True, fastmath=fastmath)(function)


def exact_kernel(function: Callable[..., Any]) -> Any:
    """A kernel whose arithmetic is not reordered."""
    return kernel(function, fastmath=False)


@kernel
def start_numba() -> None:
    """The first call of any kernel takes half a second, which can pass while a file is read."""
