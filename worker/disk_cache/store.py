"""The store is the cache's folder. It keeps its entries within a size, and evicts the oldest.

An entry is written under a temporary name and then renamed, so servers that share the folder need
no lock. Whatever a crash leaves behind is evicted like any other entry.
"""

import json
import logging
import os
import re
import shutil
import time
import uuid
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub.constants import HF_ASSETS_CACHE

from worker.disk_cache.keys import KEY_LENGTH
from worker.options import WorkerOptions, format_size

log = logging.getLogger(__name__)

_PARTIAL_SUFFIX = ".partial"
# The user may keep other files in the folder, and only names like these are ever deleted.
_ENTRY_NAME = re.compile(rf"[0-9a-f]{{{KEY_LENGTH}}}\.[a-z]+(\.[0-9a-f]+\{_PARTIAL_SUFFIX})?")
_ABANDONED_SECONDS = 24 * 3600  # No entry takes this long to write.
_MIN_FREE_BYTES = 2 << 30  # The cache leaves this much of its disk free.
_CHECKSUM_BYTES = 4


class DiskCache:
    """A disk cache is one folder of entries. An entry is a file or a folder, named KEY.KIND."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self.folder = folder
        self._max_bytes = max_bytes

    @classmethod
    def from_options(cls, options: WorkerOptions) -> "DiskCache | None":
        if not options.disk_cache:
            return None
        folder = options.disk_cache_dir or Path(HF_ASSETS_CACHE) / "tokenwell"
        return cls(folder.expanduser(), options.disk_cache_size)

    def use(self, name: str) -> Path:
        """Return the path of an entry, which need not exist, and mark it as recently used."""
        path = self.folder / name
        with suppress(OSError):  # The entry may be missing, or the folder read-only.
            os.utime(path)
        return path

    def reserve(self, name: str, nbytes: int) -> Path:
        """Make room for an entry and return a temporary path for it, or raise OSError."""
        if nbytes > self._max_bytes:
            raise OSError(f"it takes {format_size(nbytes)}, which is over --disk-cache-size")
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._evict_down_to(self._max_bytes - nbytes)
        if shutil.disk_usage(self.folder).free < nbytes + _MIN_FREE_BYTES:
            raise OSError(f"less than {format_size(_MIN_FREE_BYTES)} of the disk would stay free")
        return self.folder / f"{name}.{uuid.uuid4().hex}{_PARTIAL_SUFFIX}"

    def publish(self, temporary: Path, name: str) -> None:
        """Turn what was written at a temporary path into an entry."""
        temporary.replace(self.folder / name)
        # The entry may be larger than was reserved, and another server may have written one too.
        self._evict_down_to(self._max_bytes, keep=name)

    def read_json(self, name: str) -> Any:
        """Return the value in an entry, or None if that is missing or damaged."""
        try:
            return decode_json(self.use(name).read_bytes())
        except (OSError, ValueError):
            return None

    def write_json(self, name: str, value: object) -> None:
        content = encode_json(value)
        try:
            temporary = self.reserve(name, len(content))
            temporary.write_bytes(content)
            self.publish(temporary, name)
        except OSError as error:
            log.debug("Cannot write to the disk cache in %s: %s", self.folder, error)

    def _evict_down_to(self, nbytes: int, keep: str | None = None) -> None:
        entries = []
        for path in self.folder.iterdir():
            if _ENTRY_NAME.fullmatch(path.name):
                with suppress(FileNotFoundError):  # Another server may be evicting it too.
                    entries.append((path.stat().st_mtime, _size(path), path))
        total = sum(size for _, size, _ in entries)
        for used_at, size, path in sorted(entries):
            is_abandoned = (
                path.suffix == _PARTIAL_SUFFIX and time.time() - used_at > _ABANDONED_SECONDS
            )
            if is_abandoned or (total > nbytes and path.name != keep):
                remove(path)
                total -= size


def encode_json(value: object) -> bytes:
    """Return a value as JSON, behind a checksum."""
    text = json.dumps(value, separators=(",", ":")).encode()
    return zlib.crc32(text).to_bytes(_CHECKSUM_BYTES) + text


def decode_json(content: bytes) -> Any:
    """Return the value that `encode_json` was given, or raise ValueError."""
    text = content[_CHECKSUM_BYTES:]
    if zlib.crc32(text).to_bytes(_CHECKSUM_BYTES) != content[:_CHECKSUM_BYTES]:
        raise ValueError("its checksum is wrong")
    return json.loads(text)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it exists and that is allowed."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with suppress(OSError):
            path.unlink()


def _size(path: Path) -> int:
    if path.is_dir():
        return sum(file.stat().st_size for file in path.rglob("*"))
    return path.stat().st_size
