"""Write a published model's shape at its real size, with random weights in bfloat16.

The checkpoint gets the default model's tokenizer, filled up to the published vocabulary. It serves
to measure speed and memory where the real weights cannot be downloaded.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from bench.published_shapes import model_class_of, model_names, published_config
from worker.options import DEFAULT_MODEL

_WEIGHT_SCALE = 0.02


def write_checkpoint(name: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(published_config(name), indent=2))
    config = AutoConfig.from_pretrained(folder)
    _write_tokenizer(folder, config.get_text_config().vocab_size)
    with torch.device("meta"):
        model = model_class_of(folder)(config)

    torch.manual_seed(0)
    weight_map = {}
    for key, shape_holder in model.state_dict().items():
        if key in model.all_tied_weights_keys:
            continue
        weight = torch.empty(shape_holder.shape, dtype=torch.bfloat16).normal_(std=_WEIGHT_SCALE)
        if key.endswith("layer_scalar"):
            weight += 1
        elif "norm" in key:
            weight += 0.2  # This suits norms that add 1 to their weight, and those that do not.
        weight_map[key] = f"model-{key}.safetensors"
        save_file({key: weight}, folder / weight_map[key])
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Add words that no text is split into, so that every id that the model samples has a text."""
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)
    file = folder / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    for token_id in range(len(vocabulary), vocab_size):
        vocabulary[f"Ġword{token_id}"] = token_id
    file.write_text(json.dumps(tokenizer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=model_names(), metavar="NAME", help="a hub id")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    write_checkpoint(arguments.name, arguments.folder)


if __name__ == "__main__":
    main()
