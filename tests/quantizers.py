"""These functions write checkpoints as GPTQ, AWQ, ChatGLM and bitsandbytes do.

The first three are packed here value by value, with none of Tokenwell's code. Each of their
functions takes a weight, and returns the values that its codes stand for and the tensors to save.
"""

import json
from dataclasses import dataclass

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from worker.quantization.scales import bitsandbytes_functions

AWQ_OUTPUT_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass
class AffineQuantized:
    """This is a weight that has been rounded to `(code - zero) * scale`, in groups of inputs."""

    codes: torch.Tensor
    scales: torch.Tensor
    zeros: torch.Tensor
    group_of_input: torch.Tensor
    values: torch.Tensor


def pack_words(values, bits):
    """Pack the last axis into int32, the first value in the lowest bits. A negative one borrows."""
    per_word = 32 // bits
    fields = values.long().unflatten(-1, (-1, per_word))
    words = sum(fields[..., index] << (bits * index) for index in range(per_word))
    return words.int().contiguous()


def round_in_groups(weight, bits, group_size, *, shuffled=False, symmetric=False):
    max_code = 2**bits - 1
    num_inputs = weight.shape[1]
    positions = torch.arange(num_inputs)
    if shuffled:
        positions = torch.randperm(num_inputs, generator=torch.Generator().manual_seed(num_inputs))
    group_of_input = positions // (group_size if group_size > 0 else num_inputs)
    groups = [weight[:, group_of_input == group] for group in group_of_input.unique()]
    low = torch.stack([group.amin(1) for group in groups], 1).clamp(max=0)
    high = torch.stack([group.amax(1) for group in groups], 1).clamp(min=0)
    if symmetric:
        high = high.maximum(-low)
        low = -high

    scales = ((high - low) / max_code).half()
    if symmetric:
        zeros = torch.full_like(low, (max_code + 1) / 2)
    else:
        zeros = (-low / scales).round()
        zeros[0] = 0  # A zero point of 0 is a special case in GPTQ's first format.

    input_scales = scales[:, group_of_input]
    input_zeros = zeros[:, group_of_input]
    codes = ((weight / input_scales).round() + input_zeros).clamp(0, max_code)
    values = (codes - input_zeros) * input_scales
    return AffineQuantized(codes, scales, zeros, group_of_input, values)


def gptq(weight, bits=4, group_size=128, desc_act=False, sym=False, checkpoint_format="gptq"):
    rounded = round_in_groups(weight, bits, group_size, shuffled=desc_act, symmetric=sym)
    stored_zeros = rounded.zeros.T
    if checkpoint_format == "gptq":
        stored_zeros = stored_zeros - 1
    return rounded.values, {
        "qweight": pack_words(rounded.codes, bits).T,
        "qzeros": pack_words(stored_zeros, bits),
        "scales": rounded.scales.T,
        "g_idx": rounded.group_of_input.int(),
        "bias": torch.zeros(len(weight), dtype=torch.float16),
    }


def awq(weight, bits=4, group_size=128):
    def pack_interleaved(values):
        interleaved = values.unflatten(1, (-1, 8))[..., AWQ_OUTPUT_ORDER].flatten(1)
        return pack_words(interleaved, bits)

    rounded = round_in_groups(weight, bits, group_size)
    return rounded.values, {
        "qweight": pack_interleaved(rounded.codes.T),
        "qzeros": pack_interleaved(rounded.zeros.T),
        "scales": rounded.scales.T,
    }


def chatglm(weight, bits=4):
    scales = (weight.abs().amax(1) / (2 ** (bits - 1) - 1)).half()
    codes = (weight / scales[:, None]).round().to(torch.int8)
    values = codes * scales[:, None].float()
    if bits == 4:
        codes = (codes[:, ::2] << 4) | (codes[:, 1::2] & 0xF)
    return values, {"weight": codes, "weight_scale": scales}


def is_layer_matrix(name, weight):
    """True for a matrix inside a numbered layer, unless it is as small as an MoE router's."""
    is_in_layer = any(component.isdigit() for component in name.split("."))
    return is_in_layer and weight.dim() == 2 and len(weight) > 8


def quantize_checkpoint(folder, quantizer, float_copy=None, **settings):
    """Quantize the checkpoint in `folder` in place.

    If `float_copy` is a copy of the folder, it gets the values that the codes stand for.
    """
    original_file = folder / "model.safetensors"
    if original_file.exists():
        weights = load_file(original_file)
    else:
        original_file = folder / "pytorch_model.bin"
        weights = torch.load(original_file)
    config = json.loads((folder / "config.json").read_text())
    transposed = config["model_type"] == "gpt2"

    quantized = {}
    floats = {}
    for name, weight in weights.items():
        if not is_layer_matrix(name, weight):
            quantized[name] = weight
            floats[name] = weight
            continue
        values, tensors = quantizer((weight.T if transposed else weight).float(), **settings)
        floats[name] = values.T if transposed else values
        for key, tensor in tensors.items():  # The model's own bias wins over GPTQ's zeros.
            quantized.setdefault(name.removesuffix("weight") + key, tensor)
    replace_weights(original_file, quantized)
    if float_copy:
        replace_weights(float_copy / original_file.name, floats)

    settings = {"bits": 4, **settings}
    if quantizer is chatglm:
        config["quantization_bit"] = settings["bits"]
    else:
        method = quantizer.__name__
        config["quantization_config"] = {"quant_method": method, "group_size": 128, **settings}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def replace_weights(old_file, weights):
    """Delete a file of weights, and save model.safetensors beside where it was."""
    old_file.unlink()
    contiguous = {name: tensor.contiguous() for name, tensor in weights.items()}
    save_file(contiguous, old_file.with_name("model.safetensors"))


def load_with_bitsandbytes(folder, dtype):
    """Return the model as transformers itself quantizes it, for "int4" or "int8"."""
    bitsandbytes_functions()  # This imports the package without its download.
    config = BitsAndBytesConfig(
        load_in_8bit=dtype == "int8",
        load_in_4bit=dtype == "int4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return AutoModelForCausalLM.from_pretrained(
        folder, device_map="cpu", dtype=torch.bfloat16, quantization_config=config
    )
