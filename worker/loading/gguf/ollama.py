"""This module translates the files that Ollama's own converter wrote into llama.cpp's conventions.

Most of Ollama's blobs come from llama.cpp's converter. Those of its multimodal models do not. They
hold their towers too, and leave out settings that Ollama's engine hard-codes.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from worker.errors import LoadError

TOWER_PREFIXES = ("v.", "a.", "mm.", "model.vision_tower.", "model.embed_vision.")
_GEMMA_3_SCALED_CONTEXT = 131_072  # The sizes with this context all have a linear RoPE scaling.


def in_llama_cpp_terms(
    path: Path, metadata: dict[str, Any], tensor_names: Iterable[str]
) -> dict[str, Any]:
    """Return the metadata as llama.cpp's converter would have written it."""
    architecture = metadata.get("general.architecture")
    if architecture == "gemma3" and "gemma3.attention.layer_norm_rms_epsilon" not in metadata:
        return _gemma3(metadata)
    if metadata.get("tokenizer.ggml.pre") == "gemma4":
        return metadata | {"tokenizer.ggml.model": "gemma4"}
    has_towers = any(name.startswith(TOWER_PREFIXES) for name in tensor_names)
    if has_towers and architecture != "clip":
        raise LoadError(
            f"{path} was written by Ollama's own converter, whose conventions for {architecture!r} "
            "Tokenwell does not know. Take a GGUF file of that model from the Hugging Face Hub."
        )
    return metadata


def _gemma3(metadata: dict[str, Any]) -> dict[str, Any]:
    given = dict(metadata)
    defaults = {
        "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
        "gemma3.rope.freq_base": given.pop("gemma3.rope.global.freq_base", 1e6),
        "gemma3.rope.freq_base_swa": given.pop("gemma3.rope.local.freq_base", 1e4),
        "tokenizer.ggml.add_space_prefix": False,
    }
    if given.get("gemma3.context_length") == _GEMMA_3_SCALED_CONTEXT:
        defaults |= {"gemma3.rope.scaling.type": "linear", "gemma3.rope.scaling.factor": 8.0}
    return defaults | given
