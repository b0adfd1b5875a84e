"""This module reads the metadata that describes a GGUF model's architecture.

llama.cpp adds a key whenever a model needs some new arithmetic. A key that nothing has read is
therefore a reason to refuse the file, as ignoring it could give wrong tokens.
"""

from typing import Any

import numpy as np

from worker.errors import LoadError
from worker.loading.gguf.files import GgufModel
from worker.loading.gguf.rows import TensorRows

# These keys repeat what the tensors' shapes say, or concern only images and sound.
_HARMLESS_PREFIXES = ("vocab_size", "attention.value_length", "vision.", "audio.", "mm.")
# These keys lie outside the architecture's own, and ask for a transform of the activations.
_UNSUPPORTED_PREFIXES = ("prism.",)
_REQUIRED: Any = object()


class Hyperparameters:
    """This gives the values under the architecture's prefix, and notes which have been read."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._prefix = f"{model.architecture}."
        self._read_keys: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        return self.get(key, _REQUIRED)

    def get(self, key: str, default: Any = None) -> Any:
        """Return a value as a number, a string or a list."""
        self._read_keys.add(key)
        value = self.model.metadata.get(self._prefix + key, default)
        if value is _REQUIRED:
            raise LoadError(f"{self.model.path} lacks the key {self._prefix}{key}.")
        if isinstance(value, float):
            return float(str(np.float32(value)))  # The file has 1e-5 as 9.999999747e-6.
        return value.tolist() if hasattr(value, "tolist") else value

    def per_layer(self, key: str, default: Any = _REQUIRED) -> list[Any]:
        """Return a value for each layer, whether the file gives a list or one for them all."""
        value = self.get(key, default)
        return value[: self.num_layers] if isinstance(value, list) else [value] * self.num_layers

    @property
    def num_layers(self) -> int:
        """Return the number of decoder layers, without any for multi-token prediction."""
        count = self["block_count"]
        count -= self.get("nextn_predict_layers", 0)
        num_tensors = len(self.model.tensors)
        if not isinstance(count, int) or not 0 < count <= num_tensors:
            raise LoadError(
                f"{self.model.path} claims {count} layers, but has {num_tensors} tensors."
            )
        return count

    def has_tensor(self, name: str) -> bool:
        return name in self.model.tensors

    def vector(self, name: str) -> list[float]:
        """Return the values of a small tensor that stands for a part of the config."""
        values: list[float] = TensorRows.of(self.model.tensors[name]).floats().flatten().tolist()
        return values

    def ignore(self, *keys: str) -> None:
        """Note that these keys do not affect what the model does with text."""
        self._read_keys.update(keys)

    def require_all_read(self) -> None:
        unread = []
        for full_key in self.model.metadata:
            key = full_key.removeprefix(self._prefix)
            is_known = key in self._read_keys or key.startswith(_HARMLESS_PREFIXES)
            is_architectures_own = full_key.startswith(self._prefix)
            if (is_architectures_own and not is_known) or key.startswith(_UNSUPPORTED_PREFIXES):
                unread.append(repr(full_key))
        if unread:
            raise LoadError(
                f"{self.model.path} sets {', '.join(unread[:5])}, which Tokenwell does not "
                "implement. Ignoring that could give wrong tokens. Serve the original checkpoint."
            )
