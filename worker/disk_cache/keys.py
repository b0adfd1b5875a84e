"""This module hashes what an entry of the disk cache depends on into that entry's key."""

import hashlib
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

KEY_LENGTH = 32
_WORKER_PACKAGE = Path(__file__).parent.parent
_CODE_SUFFIXES = (".py", ".so", ".pyd")


class FileIdentity(NamedTuple):
    """This identifies one version of a file."""

    path: str
    size: int
    inode: int
    modified_ns: int
    changed_ns: int  # A copy can keep the time of modification, but not this one.


def make_key(*dependencies: object) -> str:
    """Return a key for values whose `repr` is the same in every process."""
    return hashlib.sha256(repr(dependencies).encode()).hexdigest()[:KEY_LENGTH]


def files_identity(paths: Iterable[Path]) -> list[FileIdentity]:
    """Describe files so that any change to them shows, without reading gigabytes."""
    identities = []
    for path in sorted(paths):
        status = path.stat()
        times = (status.st_mtime_ns, status.st_ctime_ns)
        identities.append(FileIdentity(str(path), status.st_size, status.st_ino, *times))
    return identities


@cache
def software_identity() -> str:
    """Return a hash of the worker's code, Python's version and every installed package's."""
    digest = hashlib.sha256(sys.version.encode())
    for path in sorted(_WORKER_PACKAGE.rglob("*")):
        if path.suffix in _CODE_SUFFIXES:
            digest.update(path.read_bytes())
    # The name of a package's metadata folder includes its version.
    packages: set[str] = set()
    for folder in sys.path:
        with suppress(OSError):
            packages.update(path.name for path in Path(folder).glob("*.*-info"))
    digest.update(repr(sorted(packages)).encode())
    return digest.hexdigest()
