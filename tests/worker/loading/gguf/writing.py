"""These functions change GGUF files, with the `gguf` package's own reader and writer."""

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType

from tests.worker.loading.gguf.record import FILES

F32 = GGMLQuantizationType.F32
# Each of these types has its float16 scales at these offsets of a block.
_SCALE_OFFSETS = {
    "Q4_0": [0],
    "Q5_0": [0],
    "Q8_0": [0],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
}


def random_blocks(block_type, rows, columns, seed=0):
    """Return rows of random bytes, whose scales are finite. Every bit of a block then matters."""
    generator = np.random.default_rng(seed)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[block_type]
    blocks = generator.integers(0, 256, (rows, columns // block_size, block_bytes), np.uint8)
    for offset in _SCALE_OFFSETS[block_type.name]:
        scales = generator.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    if block_type.name == "MXFP4":
        blocks[..., 0] = generator.integers(120, 126, blocks.shape[:2])
    return blocks.reshape(rows, -1)


def rewrite(name, target, *, keys=None, tensors=None, type_of=None, as_floats=False, **options):
    """Copy a recorded file to `target`, with some changes, and return `target`.

    `keys` and `tensors` replace or add entries, and None removes one. `type_of` gives each matrix
    its type from its name. With `as_floats`, the rounded values are stored in float32.
    """
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    metadata = {}
    for key, field in reader.fields.items():
        if not key.startswith("GGUF."):
            metadata[key] = (field.contents(), *field.types)
    for key, value in (keys or {}).items():
        if value is None:
            del metadata[key]
        else:
            metadata[key] = (value, GGUFValueType.get_type(value))
    writer = gguf.GGUFWriter(target, metadata.pop("general.architecture")[0], **options)
    for key, (value, *types) in metadata.items():
        writer.add_key_value(key, value, *types)

    arrays = {}
    for tensor in reader.tensors:
        arrays[tensor.name] = gguf.dequantize(tensor.data, tensor.tensor_type)
    stays_float = {tensor.name for tensor in reader.tensors if tensor.tensor_type == F32}
    for tensor_name, values in (arrays | (tensors or {})).items():
        if values is None:
            continue
        if type_of is None or tensor_name in stays_float or values.shape[-1] % 32:
            writer.add_tensor(tensor_name, values)
            continue
        block_type = GGMLQuantizationType[type_of(tensor_name)]
        blocks = gguf.quantize(values, block_type)
        if as_floats:
            writer.add_tensor(tensor_name, gguf.dequantize(blocks, block_type))
        else:
            writer.add_tensor(tensor_name, blocks, raw_dtype=block_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
