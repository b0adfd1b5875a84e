"""This module finds the GGUF files of one model, and joins their headers."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from worker.errors import LoadError
from worker.loading.gguf.header import TensorInfo, read_header
from worker.loading.gguf.ollama import in_llama_cpp_terms

_SHARD_SUFFIX = re.compile(r"-(\d{5})-of-(\d{5})\.gguf$")  # An example is -00001-of-00003.gguf.
# These files lie beside a model, and hold its vision tower, a draft head or calibration data.
_COMPANION_FILE = re.compile(r"mmproj|^mtp-|imatrix\.gguf$", re.IGNORECASE)
_MAX_LISTED_FILES = 30


@dataclass(frozen=True, eq=False)
class GgufModel:
    """This is the metadata and the list of tensors of one model, which may span several shards."""

    path: Path  # This is the first shard.
    metadata: dict[str, Any]
    tensors: dict[str, TensorInfo]

    @property
    def architecture(self) -> str:
        """Return llama.cpp's name for the model's architecture, such as `qwen3`."""
        return str(self.metadata.get("general.architecture"))


def open_model(path: Path) -> GgufModel:
    """Read the headers of a file, and of the other shards if it is one of a split set."""
    paths = [path.with_name(name) for name in shard_names(path.name)]
    for shard in paths:
        if not shard.is_file():
            raise LoadError(f"{path.name} is one of {len(paths)} shards, and {shard} is missing.")
    headers = [read_header(shard) for shard in paths]
    metadata = headers[0].metadata
    if metadata.get("general.type", "model") != "model":
        raise LoadError(
            f"{path} holds no language model, but is of the type {metadata['general.type']!r}. "
            "A LoRA adapter must be in PEFT's format."
        )

    num_shards = metadata.get("split.count")
    if isinstance(num_shards, int) and max(1, num_shards) != len(paths):
        raise LoadError(
            f"{path} is one of {num_shards} shards, whose names must end as in "
            f"-00001-of-{num_shards:05}.gguf."
        )
    tensors = {tensor.name: tensor for header in headers for tensor in header.tensors}
    if len(tensors) != metadata.get("split.tensors.count", len(headers[0].tensors)):
        raise LoadError(f"{path} repeats a tensor, or its shards are not from the same model.")
    return GgufModel(paths[0], in_llama_cpp_terms(path, metadata, tensors), tensors)


def shard_names(name: str) -> list[str]:
    """Return the names of all the files in a split set, given any one of them."""
    match = _SHARD_SUFFIX.search(name)
    if match is None or not 1 <= int(match[1]) <= int(match[2]):
        return [name]
    stem = name[: match.start()]
    count = match[2]
    return [f"{stem}-{number:05}-of-{count}.gguf" for number in range(1, int(count) + 1)]


def model_files(names: Iterable[str]) -> list[str]:
    """Return those of the names that stand for a GGUF model. A split set has its first shard."""
    models = set()
    for name in names:
        if name.lower().endswith(".gguf") and not _COMPANION_FILE.search(Path(name).name):
            models.add(shard_names(name)[0])
    return sorted(models)


def files_with_tag(names: Iterable[str], tag: str) -> list[str]:
    """Return the models whose file has this name, or ends in this quantization, such as Q4_K_M.

    Of `model-Q4_K_M.gguf` and `model-UD-Q4_K_M.gguf`, that tag means only the shorter.
    """
    stem = re.escape(_SHARD_SUFFIX.sub("", tag).removesuffix(".gguf"))
    pattern = re.compile(rf"(^|[-_./]){stem}(\.gguf$|{_SHARD_SUFFIX.pattern})", re.IGNORECASE)
    matches = [name for name in model_files(names) if pattern.search(name)]
    if not matches:
        return []
    shortest = min(matches, key=len)
    model_name = pattern.split(shortest)[0]
    are_variants_of_it = all(name.startswith(model_name) for name in matches)
    return [shortest] if are_variants_of_it else matches


def list_of_files(names: list[str]) -> str:
    """Return file names for an error message."""
    listed = ", ".join(names[:_MAX_LISTED_FILES])
    return listed if len(names) <= _MAX_LISTED_FILES else f"{listed} and more"
