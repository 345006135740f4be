"""Run a command, and turn its errors and warnings into plain messages."""

import atexit
import gc
import os
import sys
import warnings
from io import TextIOWrapper
from typing import Any

from mpunet_variants.cli.app import app
from mpunet_variants.errors import MpvError, MpvWarning


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    if issubclass(category, MpvWarning):  # the libraries' own are nothing that a user can act on
        print(f"Warning: {message}", file=sys.stderr)


def main() -> None:
    # NumPy's matrices here are tiny; its idle threads would only spin on the network's cores.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the terminal cannot show must not end a job
    gc.set_threshold(100_000)  # or the collector goes over the libraries again and again as they load
    atexit.register(gc.freeze)  # collecting the libraries' objects one by one would only delay the exit
    warnings.showwarning = _show_warning
    try:
        app(prog_name="mpv")
    except MpvError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error.filename or 'a file'}: {error.strerror or error}. Check the path and its permissions.")
    except MemoryError:
        sys.exit("Error: out of memory. Close other programs, or use a larger machine.")
