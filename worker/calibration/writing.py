"""This module writes the files of a quantized checkpoint."""

import json
import shutil
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from worker.calibration.output import STAGING_SUFFIX
from worker.loading.checkpoint import Checkpoint
from worker.quantization.scheme import TOKENWELL_METHOD
from worker.request_types.json_values import Json

_SHARD_BYTES = 1 << 30
_WEIGHT_SUFFIXES = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".gguf",
    ".h5",
    ".onnx",
    ".msgpack",
    ".ckpt",
)
_SUBFOLDER_GLOBS = ("*/**/*.py", "additional_chat_templates/*")


def copy_small_files(
    source: Checkpoint, folder: Path, *, skip_prefixes: tuple[str, ...] = ()
) -> None:
    """Copy a checkpoint's files other than weights, such as its tokenizer, code and license."""
    for file in source.utf8_folder.iterdir():
        is_skipped = file.name.startswith((".", "adapter_", *skip_prefixes))
        belongs_to_weights = file.suffix in _WEIGHT_SUFFIXES or file.name.endswith(".index.json")
        if file.is_file() and not is_skipped and not belongs_to_weights:
            shutil.copyfile(file, folder / file.name)

    for pattern in _SUBFOLDER_GLOBS:
        for file in source.folder.glob(pattern):
            relative = file.relative_to(source.folder)
            # The output may lie within the source's folder.
            is_staged = any(name.endswith(STAGING_SUFFIX) for name in relative.parts)
            if is_staged or relative.parts[0].startswith("."):
                continue
            target = folder / relative
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, target)


def write_config(
    folder: Path,
    config: Json,
    compute_dtype: str,
    skipped_modules: list[str],
    *,
    needs_tokenwell: bool,
) -> None:
    """Write config.json, with a `quantization_config` for bitsandbytes' NF4."""
    quantization_config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": compute_dtype,
        "llm_int8_skip_modules": skipped_modules,
    }
    if needs_tokenwell:
        # Under bitsandbytes' name, transformers would make up the weights that it cannot read.
        quantization_config["quant_method"] = TOKENWELL_METHOD
        del quantization_config["load_in_4bit"]
    config = config | {"quantization_config": quantization_config}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


class ShardWriter:
    """This writes tensors to safetensors files of about a gigabyte, so few are held in memory."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pending: dict[str, Tensor] = {}
        self._names_by_shard: list[list[str]] = []
        self.nbytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """Add tensors, which will all be in the same shard."""
        for name, tensor in tensors.items():
            self._pending[name] = tensor.contiguous()
        if self._pending_bytes() >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        """Write the last shard, give the shards their final names, and write any index."""
        self._flush()
        shard_count = len(self._names_by_shard)
        weight_map = {}
        for index, tensor_names in enumerate(self._names_by_shard):
            file_name = "model.safetensors"
            if shard_count > 1:
                file_name = f"model-{index + 1:05}-of-{shard_count:05}.safetensors"
            self._temporary_path(index).rename(self._folder / file_name)
            for tensor_name in tensor_names:
                weight_map[tensor_name] = file_name
        if shard_count > 1:
            shard_index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
            index_path = self._folder / "model.safetensors.index.json"
            index_path.write_text(json.dumps(shard_index, indent=2))

    def _flush(self) -> None:
        if not self._pending:
            return
        path = self._temporary_path(len(self._names_by_shard))
        save_file(self._pending, path, {"format": "pt"})
        # safetensors makes its files readable only by their owner.
        shutil.copymode(self._folder / "config.json", path)
        self.nbytes += self._pending_bytes()
        self._names_by_shard.append(list(self._pending))
        self._pending = {}

    def _pending_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._pending.values())

    def _temporary_path(self, index: int) -> Path:
        return self._folder / f"{index}.shard"
