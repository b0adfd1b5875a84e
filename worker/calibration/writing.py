"""Writing a checkpoint's files."""

import json
import shutil
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from worker.calibration.output import DRAFT_SUFFIX
from worker.loading.checkpoint import Checkpoint

_SHARD_BYTES = 1 << 30
_NOT_COPIED = (".safetensors", ".bin", ".pt", ".pth", ".gguf", ".h5", ".onnx", ".msgpack", ".ckpt")


def copy_small_files(source: Checkpoint, folder: Path, but: tuple[str, ...] = ()) -> None:
    """The tokenizer, the code, the licence and such."""
    for file in source.small_files.iterdir():
        skipped = file.name.startswith((".", "adapter_", *but)) or file.name.endswith(".index.json")
        if file.is_file() and not skipped and file.suffix not in _NOT_COPIED:
            shutil.copyfile(file, folder / file.name)
    for pattern in ("*/**/*.py", "additional_chat_templates/*"):
        for file in source.folder.glob(pattern):
            within = file.relative_to(source.folder)
            in_draft = any(part.endswith(DRAFT_SUFFIX) for part in within.parts)
            if not in_draft and not within.parts[0].startswith("."):
                (folder / within).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, folder / within)


def write_config(folder: Path, values: dict[str, Any], floats: str, spared: list[str]) -> None:
    how = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": True,
        "bnb_4bit_compute_dtype": floats,
        "llm_int8_skip_modules": spared,
    }
    (folder / "config.json").write_text(json.dumps(values | {"quantization_config": how}, indent=2))


class Shards:
    """Tensors go to disk a gigabyte at a time."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._waiting: dict[str, Tensor] = {}
        self._written: list[list[str]] = []
        self.nbytes = 0

    def add(self, tensors: dict[str, Tensor]) -> None:
        """These stay in one file."""
        self._waiting |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        if sum(tensor.nbytes for tensor in self._waiting.values()) >= _SHARD_BYTES:
            self._flush()

    def finish(self) -> None:
        self._flush()
        count, places = len(self._written), dict[str, str]()
        for index, names in enumerate(self._written):
            file = f"model{f'-{index + 1:05}-of-{count:05}' * (count > 1)}.safetensors"
            (self._folder / f"{index}.shard").rename(self._folder / file)
            places |= dict.fromkeys(names, file)
        if count > 1:
            index_of = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            (self._folder / "model.safetensors.index.json").write_text(
                json.dumps(index_of, indent=2)
            )

    def _flush(self) -> None:
        if self._waiting:
            file = self._folder / f"{len(self._written)}.shard"
            save_file(self._waiting, file, {"format": "pt"})
            shutil.copymode(self._folder / "config.json", file)  # safetensors keeps it private
            self.nbytes += sum(tensor.nbytes for tensor in self._waiting.values())
            self._written.append(list(self._waiting))
            self._waiting = {}
