"""Credentials for one run of a Dask cluster, whose scheduler would otherwise run anybody's code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any


@contextmanager
def fresh_credentials(shared: Path) -> Iterator[Any]:
    """A Dask `Security` whose files lie in a private folder under `shared` until the context ends.

    Workers are told the files' paths, so the key is on no command line and in no job script.
    """
    from distributed import Security

    made = Security.temporary()
    with TemporaryDirectory(prefix=".mpv-keys-", dir=shared) as folder:
        certificate, key = Path(folder, "certificate.pem"), Path(folder, "key.pem")
        for path, text in ((certificate, made.tls_ca_file), (key, made.tls_worker_key)):
            path.touch(0o600)
            path.write_text(text)
        files = {"tls_ca_file": str(certificate)}
        for role in ("client", "scheduler", "worker"):
            files |= {f"tls_{role}_cert": str(certificate), f"tls_{role}_key": str(key)}
        yield Security(require_encryption=True, **files)
