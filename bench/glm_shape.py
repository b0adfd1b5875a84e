"""Write a 19 GB checkpoint with GLM-4-Voice's shape and random weights, without the network."""

import argparse
import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GlmConfig, GlmForCausalLM

from bench.byte_tokenizer import save_byte_tokenizer
from worker.calibration.formats import NF4
from worker.calibration.gptq import QuantizedMatrix, quantize_matrix
from worker.calibration.writing import write_config

HIDDEN_SIZE = 4096
INTERMEDIATE_SIZE = 13696
VOCAB_SIZE = 168960
# The embedding stays in bfloat16. A decode step reads only one row of it.
EMBEDDING_BYTES = 2 * VOCAB_SIZE * HIDDEN_SIZE

_REQUIRED_DISK_BYTES = 21e9
# Drawing 9 billion random numbers would be slow, so all weights are slices of one buffer of noise.
# Each slice starts this many elements after the one before.
_NOISE_OFFSET = 64


def write_checkpoint(folder: Path, nf4: bool = False, **sizes: int) -> None:
    """Write the checkpoint in bfloat16, or with its layers in NF4. `sizes` override the config."""
    values = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 8192, **sizes}
    config = GlmConfig(**values, pad_token_id=0, eos_token_id=1, dtype="bfloat16")
    config.save_pretrained(folder)
    save_byte_tokenizer(folder)

    weight_map: dict[str, str] = {}
    # Quantizing each shape once saves time.
    quantized_by_shape: dict[torch.Size, QuantizedMatrix] = {}
    for name, weight in _random_weights(config):
        tensors = {name: weight}
        if nf4 and ".layers." in name and weight.dim() == 2:
            if weight.shape not in quantized_by_shape:
                quantized_by_shape[weight.shape] = quantize_matrix(
                    weight, NF4, None, torch.bfloat16
                )
            tensors = quantized_by_shape[weight.shape].state_dict_entries(
                name.removesuffix(".weight")
            )
        file_name = f"{name}.safetensors"
        save_file(tensors, folder / file_name)
        weight_map.update(dict.fromkeys(tensors, file_name))
    if nf4:
        write_config(folder, config.to_dict(), "bfloat16", ["lm_head"], needs_tokenwell=False)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _random_weights(config: GlmConfig) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield the name and a random value of each of the model's parameters."""
    with torch.device("meta"):
        parameters = dict(GlmForCausalLM(config).named_parameters())
    largest = max(parameter.numel() for parameter in parameters.values())
    noise = (torch.randn(largest + len(parameters) * _NOISE_OFFSET) * 0.01).bfloat16()
    for index, (name, parameter) in enumerate(parameters.items()):
        start = index * _NOISE_OFFSET
        weight = noise[start : start + parameter.numel()].view(parameter.shape)
        if "norm" in name:
            weight = weight + 1
        yield name, weight


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--folder", default=tempfile.gettempdir(), help="a folder with room for the checkpoint"
    )


@contextlib.contextmanager
def temporary_checkpoint(root: str, nf4: bool = False) -> Iterator[Path]:
    """Yield a new checkpoint under `root`, and delete it afterwards."""
    if shutil.disk_usage(root).free < _REQUIRED_DISK_BYTES:
        raise SystemExit(f"{root} needs {_REQUIRED_DISK_BYTES / 1e9:.0f} GB free")
    with tempfile.TemporaryDirectory(dir=root) as folder:
        write_checkpoint(Path(folder), nf4=nf4)
        yield Path(folder)
