"""These hints tell the user what a folder holds, when that is not a checkpoint to serve."""

from pathlib import Path

# Each piece of advice completes a sentence such as "It holds ...".
_ADVICE_BY_PATTERN = {
    "*.gguf": "a GGUF file: give the path of that file.",
    "global_step*": "DeepSpeed's shards: run the zero_to_fp32.py beside them.",
    "*/*.distcp": "FSDP's shards: join them with `accelerate merge-weights`.",
    "consolidated*": "the trainer's own format: fetch the Hugging Face version of the model.",
    "*.h5": "TensorFlow's format: fetch a version with safetensors.",
    "*.msgpack": "Flax's format: fetch a version with safetensors.",
    "*.onnx": "ONNX: serve the checkpoint that it was exported from.",
    "*.incomplete": "a download that has not finished.",
}
_NESTED_CONFIG_PATTERNS = (
    "*/config.json",
    "*/adapter_config.json",
    "*/*/config.json",
    "*/*/adapter_config.json",
)
_WEIGHT_FILE_PATTERNS = ("*.safetensors", "*.pt", "*.pth", "*.ckpt")


def hint_for_folder(folder: Path) -> str | None:
    """Return a sentence that follows the error about a missing file, if there is a hint to give."""
    for pattern, advice in _ADVICE_BY_PATTERN.items():
        if any(folder.glob(pattern)):
            return f"It holds {advice}"

    nested_configs = files_matching(folder, _NESTED_CONFIG_PATTERNS)
    if nested_configs:
        newest = max(nested_configs, key=lambda file: file.stat().st_mtime)
        return f"Did you mean {newest.parent}?"

    weight_files = files_matching(folder, _WEIGHT_FILE_PATTERNS)
    if len(weight_files) == 1 and (folder / "config.json").is_file():
        found = weight_files[0].name
        usual = "model.safetensors" if found.endswith("safetensors") else "pytorch_model.bin"
        return f"If {found} holds them, rename it {usual}."
    return None


def files_matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    """Return the paths in a folder that match any of the glob patterns."""
    files: list[Path] = []
    for pattern in patterns:
        files.extend(folder.glob(pattern))
    return files
