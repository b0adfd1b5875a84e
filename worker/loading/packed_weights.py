"""This module keeps a model's packed matrices in the disk cache, as one file:

    | the bytes of each matrix | the index, as JSON | the index's length, in 8 bytes |

The matrices are read into memory, and not mapped. They can then lie on huge pages, and nothing that
happens to the file later can reach a running server.
"""

import logging
import os
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import Any, BinaryIO

from worker.disk_cache.store import decode_json, encode_json, remove
from worker.kernels.library import Kernels
from worker.loading.model_cache import ModelCache
from worker.quantization.linear.base import Matrix
from worker.quantization.linear.native import NativeMatrix

log = logging.getLogger(__name__)

_LENGTH_BYTES = 8
_CHUNK_LENGTH = 1 << 20


class PackedWeightCache:
    """This reads a model's packed matrices from the cache, or else writes them as they are packed.

    Use it as a context manager around the whole load.
    """

    def __init__(self, cache: ModelCache, kernels: Kernels, expected_bytes: int) -> None:
        self._store = cache.store
        self._name = cache.entry_name("weights", kernels.max_codebook_value)
        self._kernels = kernels
        self._expected_bytes = expected_bytes
        self._lock = Lock()  # transformers may convert weights on several threads.
        self._file: BinaryIO | None = None
        self._temporary: Path | None = None  # This is set while the file is being written.
        self._index: dict[str, Any] = {}
        self._checksum_thread = ThreadPoolExecutor(1)

    def __enter__(self) -> "PackedWeightCache":
        try:
            self._start_reading()
        except (OSError, ValueError):
            self._close()
            self._start_writing()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if self._file and self._temporary and error_type is None:
            try:
                index = encode_json(self._index)
                self._file.write(index + len(index).to_bytes(_LENGTH_BYTES))
                self._file.close()
                self._store.publish(self._temporary, self._name)
            except OSError as error:
                self._give_up_writing(error)
        self._close()
        self._checksum_thread.shutdown()

    def get(self, name: str, pack: Callable[[], Matrix]) -> Matrix:
        """Return the matrix of this name. `pack` makes it, if the cache cannot."""
        with self._lock:
            if self._file and not self._temporary:
                try:
                    return self._read(self._file, self._index[name])
                except (OSError, ValueError, KeyError):
                    log.warning("The disk cache's copy of the weights is damaged, and is dropped")
                    self._close()
                    remove(self._store.folder / self._name)
            matrix = pack()
            if self._file and isinstance(matrix, NativeMatrix):
                try:
                    self._index[name] = self._write(self._file, matrix)
                except OSError as error:
                    self._give_up_writing(error)
            return matrix

    def _start_reading(self) -> None:
        self._file = self._store.use(self._name).open("rb")
        index_end = self._file.seek(-_LENGTH_BYTES, os.SEEK_END)
        index_length = int.from_bytes(self._file.read())
        if index_length > index_end:
            raise ValueError("the file has no index")
        self._file.seek(index_end - index_length)
        self._index = decode_json(self._file.read(index_length))
        log.info("Reading the packed weights from the disk cache in %s", self._store.folder)

    def _start_writing(self) -> None:
        try:
            self._temporary = self._store.reserve(self._name, self._expected_bytes)
            self._file = self._temporary.open("xb")
        except OSError as error:
            self._give_up_writing(error)

    def _read(self, file: BinaryIO, record: dict[str, Any]) -> NativeMatrix:
        """Read a matrix. Another thread computes each chunk's checksum while the next is read."""
        matrix = NativeMatrix.empty(self._kernels, record["layout"])
        file.seek(record["offset"])
        checksums = []
        for chunk in _chunks(matrix):
            file.readinto(chunk)  # type: ignore[attr-defined]
            checksums.append(self._checksum_thread.submit(zlib.crc32, chunk))
        if [checksum.result() for checksum in checksums] != record["checksums"]:
            raise ValueError("its checksum is wrong")
        return matrix

    def _write(self, file: BinaryIO, matrix: NativeMatrix) -> dict[str, Any]:
        offset = file.tell()
        checksums = []
        for chunk in _chunks(matrix):
            file.write(chunk)
            checksums.append(zlib.crc32(chunk))
        return {"layout": matrix.layout(), "offset": offset, "checksums": checksums}

    def _give_up_writing(self, error: OSError) -> None:
        log.warning(
            "The packed weights cannot go into the disk cache in %s (%s), so the next start will "
            "be as slow as this one. See --disk-cache-dir and --no-disk-cache.",
            self._store.folder,
            error.strerror or error,
        )
        self._close()

    def _close(self) -> None:
        if self._file:
            with suppress(OSError):  # The last bytes may not fit on the disk.
                self._file.close()
        if self._temporary:
            remove(self._temporary)
        self._file = None
        self._temporary = None


def _chunks(matrix: NativeMatrix) -> Iterator[memoryview]:
    for buffer in matrix.buffers():
        for start in range(0, len(buffer), _CHUNK_LENGTH):
            yield buffer[start : start + _CHUNK_LENGTH]
