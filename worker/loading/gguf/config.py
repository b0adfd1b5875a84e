"""This module makes from a GGUF file's metadata what a checkpoint has in config.json."""

import math

from worker.errors import LoadError, summarize_error
from worker.loading.gguf.architectures import ARCHITECTURES, Architecture, Config, common_config
from worker.loading.gguf.files import GgufModel
from worker.loading.gguf.hyperparameters import Hyperparameters
from worker.loading.gguf.rows import FLOAT_DTYPES
from worker.loading.gguf.tokenizer import end_ids
from worker.quantization.scheme import Scheme

_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_MAX_BITS_OF_INT4 = 7  # A file with fewer bits for each weight is reported as int4.


def find_architecture(model: GgufModel) -> Architecture:
    name = model.architecture
    if name not in ARCHITECTURES:
        raise LoadError(
            f"{model.path} has the architecture {name!r}, which Tokenwell does not read from GGUF. "
            f"It reads {', '.join(ARCHITECTURES)}. Serve the original checkpoint instead."
        )
    return ARCHITECTURES[name]


def read_config(model: GgufModel) -> Config:
    """Return the model's config, together with its settings for generation."""
    architecture = find_architecture(model)
    file = Hyperparameters(model)
    try:
        config = common_config(file)
        config |= architecture.config(file, config)
        config |= _generation_config(model)
    except KeyError as error:
        raise LoadError(f"{model.path} lacks {error}.") from error
    except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
        raise LoadError(
            f"{model.path} does not describe a model that Tokenwell can build: "
            f"{summarize_error(error).rstrip('.')}."
        ) from error
    file.require_all_read()
    return config


def read_scheme(model: GgufModel) -> Scheme | None:
    """Return the file's quantization scheme, or None if it holds only floats."""
    tensors = model.tensors.values()
    if all(tensor.type in FLOAT_DTYPES for tensor in tensors):
        return None
    quantized = [tensor for tensor in tensors if tensor.type not in FLOAT_DTYPES]
    num_weights = sum(math.prod(tensor.shape) for tensor in quantized)
    bits = 8 * sum(tensor.nbytes for tensor in quantized) / num_weights
    return Scheme("GGUF", bits=4 if bits < _MAX_BITS_OF_INT4 else 8)


def _generation_config(model: GgufModel) -> Config:
    metadata = model.metadata
    config: Config = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": end_ids(model)}
    for key, name in _SAMPLING_KEYS.items():
        value = metadata.get(f"general.sampling.{key}")
        if value is not None:
            config[name] = round(value, 6)  # The file has 0.7 as 0.699999988.
    return config
