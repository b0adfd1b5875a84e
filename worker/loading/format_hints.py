"""What to say of a folder that is not a checkpoint, by what it does hold."""

from pathlib import Path

GGUF = (
    "llama.cpp's GGUF format, which Tokenwell does not read: serve the checkpoint that it was "
    "made from, with --dtype int4."
)
_KINDS = {
    "*.gguf": GGUF,
    "global_step*": "DeepSpeed's shards: run the zero_to_fp32.py beside them.",
    "*/*.distcp": "FSDP's shards: join them with `accelerate merge-weights`.",
    "consolidated*": "the trainer's own format: fetch the Hugging Face version of the model.",
    "*.h5": "TensorFlow's format: fetch a version with safetensors.",
    "*.msgpack": "Flax's format: fetch a version with safetensors.",
    "*.onnx": "ONNX: serve the checkpoint that it was exported from.",
    "*.incomplete": "a download that has not finished.",
}


def what_is_there(name: str, folder: Path) -> str:
    """A sentence to follow another, or nothing."""
    for pattern, advice in _KINDS.items():
        if any(folder.glob(pattern)):
            return f" It holds {advice}"
    if "gguf" in Path(name).name.lower():  # such files are not downloaded
        return f" By its name, it holds {GGUF}"
    inner = [*folder.glob("*/*config.json"), *folder.glob("*/*/config.json")]
    inner = [file for file in inner if file.name in ("config.json", "adapter_config.json")]
    if inner:
        return f" Did you mean {max(inner, key=lambda file: file.stat().st_mtime).parent}?"
    others = [f.name for s in ("safetensors", "pt", "pth", "ckpt") for f in folder.glob(f"*.{s}")]
    if len(others) == 1 and (folder / "config.json").is_file():
        usual = "model.safetensors" if others[0].endswith("safetensors") else "pytorch_model.bin"
        return f" If {others[0]} holds them, rename it {usual}."
    return ""
