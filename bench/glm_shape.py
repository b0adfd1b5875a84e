"""A checkpoint of random weights in GLM-4-Voice's shape, made without the network: 19 GB."""

import argparse
import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GlmConfig, GlmForCausalLM, PreTrainedTokenizerFast

from worker.calibration.nf4 import Rounded, round_with_care
from worker.calibration.writing import write_config

WIDTH, FFN, VOCABULARY = 4096, 13696, 168960
_DISK = 21e9


def write_checkpoint(folder: Path, nf4: bool = False, **sizes: int) -> None:
    values = {"vocab_size": VOCABULARY, "max_position_embeddings": 8192, **sizes}
    config = GlmConfig(**values, pad_token_id=0, eos_token_id=1, dtype="bfloat16")
    config.save_pretrained(folder)
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: p.shape for name, p in GlmForCausalLM(config).named_parameters()}
    largest = max(shape.numel() for shape in shapes.values())
    noise = (torch.randn(largest + len(shapes) * 64) * 0.01).bfloat16()
    places, rounded = dict[str, str](), dict[torch.Size, Rounded]()
    for index, (name, shape) in enumerate(shapes.items()):
        weight = noise[index * 64 :][: shape.numel()].view(shape)
        tensors = {name: weight + 1 if "norm" in name else weight}
        if nf4 and ".layers." in name and len(shape) == 2:
            if shape not in rounded:
                rounded[shape] = round_with_care(weight, None, torch.bfloat16)[0]
            tensors = rounded[shape].tensors(name)
        save_file(tensors, folder / f"{name}.safetensors")
        places |= dict.fromkeys(tensors, f"{name}.safetensors")
    if nf4:
        write_config(folder, config.to_dict(), "bfloat16", ["lm_head"])
    listing = {"metadata": {}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))


def add_folder_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="where there is room")


@contextlib.contextmanager
def temporary_checkpoint(root: str, nf4: bool = False) -> Iterator[Path]:
    if shutil.disk_usage(root).free < _DISK:
        raise SystemExit(f"{root} needs {_DISK / 1e9:.0f} GB free")
    with tempfile.TemporaryDirectory(dir=root) as folder:
        write_checkpoint(Path(folder), nf4)
        yield Path(folder)
