"""This module parses the header of one GGUF file, which holds its metadata and lists its tensors.

The `gguf` package has a reader too. That one trusts every count in the header, and takes half a
minute and more than a gigabyte for a large vocabulary.
"""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from worker.errors import LoadError

MAGIC = b"GGUF"

# Real files stay far below these limits.
_MAX_HEADER_BYTES = 128_000_000
_MAX_KEYS = 10_000
_MAX_TENSORS = 100_000
_MAX_ARRAY_LENGTH = 2_000_000
_MAX_DIMENSIONS = 4

_VERSIONS = (2, 3)
_LENGTH = struct.Struct("<Q")
_STRUCT_CODES = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}


@dataclass(frozen=True)
class TensorInfo:
    """This says where a tensor lies, and how it is stored."""

    name: str
    shape: tuple[int, ...]  # The order is torch's, so the last axis is the contiguous one.
    type: GGMLQuantizationType
    path: Path
    offset: int  # This counts from the start of the file.

    @property
    def nbytes(self) -> int:
        block_size, block_bytes = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_size * block_bytes


@dataclass(frozen=True)
class StringArray:
    """An array of strings, such as a vocabulary, stays in the file until it is needed."""

    path: Path
    offset: int
    count: int

    def __len__(self) -> int:
        return self.count

    def tolist(self) -> list[str]:
        with _open_parser(self.path, self.offset) as parser:
            return [parser.string() for _ in range(self.count)]


@dataclass(frozen=True)
class Header:
    """A metadata value is a number, a string, a numpy array or a `StringArray`."""

    metadata: dict[str, Any]
    tensors: list[TensorInfo]


def has_magic(path: Path) -> bool:
    """True for a file that starts as GGUF files do, whatever its name."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_header(path: Path) -> Header:
    """Parse a file's header. Raise LoadError if it is damaged, or its tensors are not all there."""
    if not has_magic(path):
        raise LoadError(f"{path} is not a GGUF file: it does not start with {MAGIC.decode()}.")
    with _open_parser(path, len(MAGIC)) as parser:
        header = parser.header()
    needed = max((tensor.offset + tensor.nbytes for tensor in header.tensors), default=0)
    size = path.stat().st_size
    if size < needed:
        raise LoadError(
            f"{path} is incomplete: it has {size:,} bytes, and its tensors need {needed:,}. "
            "Fetch it again."
        )
    return header


@contextmanager
def _open_parser(path: Path, offset: int) -> Iterator["_Parser"]:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield _Parser(path, data, offset)


class _Parser:
    """A parser reads one value after another, and checks each count before it acts on it."""

    def __init__(self, path: Path, data: mmap.mmap, offset: int) -> None:
        self._path = path
        self._data = data
        self._offset = offset
        self._end = min(len(data), _MAX_HEADER_BYTES)

    def header(self) -> Header:
        version = self._number("I")
        if version not in _VERSIONS:
            raise LoadError(
                f"{self._path} is in version {version} of GGUF, and Tokenwell reads the "
                "little-endian form of versions 2 and 3."
            )
        num_tensors = self._count("Q", "tensors", _MAX_TENSORS)
        num_keys = self._count("Q", "metadata keys", _MAX_KEYS)
        metadata = {}
        for _ in range(num_keys):
            key = self.string()
            metadata[key] = self._value(self._number("I"))
        entries = [self._tensor_entry() for _ in range(num_tensors)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        data_start = math.ceil(self._offset / alignment) * alignment
        tensors = []
        for name, shape, tensor_type, offset in entries:
            tensors.append(TensorInfo(name, shape, tensor_type, self._path, data_start + offset))
        return Header(metadata, tensors)

    def string(self) -> str:
        return self._take(self._number("Q")).decode("utf-8", "surrogateescape")

    def _value(self, value_type: int) -> object:
        if value_type == GGUFValueType.STRING:
            return self.string()
        if value_type != GGUFValueType.ARRAY:
            return self._number(self._struct_code(value_type))
        element_type = self._number("I")
        count = self._count("Q", "elements in one array", _MAX_ARRAY_LENGTH)
        if element_type != GGUFValueType.STRING:
            dtype = np.dtype("<" + self._struct_code(element_type))
            return np.frombuffer(self._take(count * dtype.itemsize), dtype)
        strings = StringArray(self._path, self._offset, count)
        for _ in range(count):
            [length] = _LENGTH.unpack_from(self._data, self._advance(_LENGTH.size))
            self._advance(length)
        return strings

    def _tensor_entry(self) -> tuple[str, tuple[int, ...], GGMLQuantizationType, int]:
        name = self.string()
        num_dimensions = self._count("I", "dimensions in one tensor", _MAX_DIMENSIONS)
        dimensions = [self._number("Q") for _ in range(num_dimensions)]
        type_number = self._number("I")
        if type_number not in GGML_QUANT_SIZES:
            raise LoadError(
                f"{self._path} has {name!r} in the type number {type_number}, which the gguf "
                "package does not know. Take another quantization of the model, such as Q4_K_M."
            )
        block_size, _ = GGML_QUANT_SIZES[type_number]
        if not dimensions or 0 in dimensions or dimensions[0] % block_size != 0:
            raise self._damaged(f"{name!r} has the impossible shape {dimensions}")
        shape = tuple(reversed(dimensions))
        return name, shape, GGMLQuantizationType(type_number), self._number("Q")

    def _struct_code(self, value_type: int) -> str:
        if value_type not in _STRUCT_CODES:
            raise self._damaged(f"it has a value of the unknown type {value_type}")
        return _STRUCT_CODES[GGUFValueType(value_type)]

    def _count(self, code: str, what: str, limit: int) -> int:
        count: int = self._number(code)
        if count > limit:
            raise self._damaged(f"it claims {count:,} {what}, and the limit is {limit:,}")
        return count

    def _number(self, code: str) -> Any:
        [number] = struct.unpack(f"<{code}", self._take(struct.calcsize(code)))
        return number

    def _take(self, num_bytes: int) -> bytes:
        start = self._advance(num_bytes)
        return self._data[start : self._offset]

    def _advance(self, num_bytes: int) -> int:
        """Move on by so many bytes, and return the offset at which they start."""
        start = self._offset
        self._offset += num_bytes
        if self._offset > len(self._data):
            raise self._damaged(f"its header runs past its end, at {len(self._data):,} bytes")
        if self._offset > self._end:
            raise self._damaged(f"its header is longer than {_MAX_HEADER_BYTES:,} bytes")
        return start

    def _damaged(self, reason: str) -> LoadError:
        return LoadError(f"{self._path} is damaged or incomplete: {reason}. Fetch it again.")
