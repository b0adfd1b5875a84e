"""Checkpoints as GPTQ, AWQ and ChatGLM write them, packed here value by value."""

import json

import torch
from safetensors.torch import load_file, save_file


def words(values, bits):
    """Along the last axis, the first value in the lowest bits. A negative one borrows."""
    fields = values.long().unflatten(-1, (-1, 32 // bits))
    return sum(fields[..., i] << bits * i for i in range(32 // bits)).int().contiguous()


def on_grid(weight, bits, group, shuffled=False, symmetric=False):
    """Codes, scales and zero points, each input's group, and the values that they stand for."""
    top, inputs = 2**bits - 1, weight.shape[1]
    shuffle = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
    groups = (shuffle if shuffled else torch.arange(inputs)) // (group if group > 0 else inputs)
    parts = [weight[:, groups == g] for g in range(int(groups.max()) + 1)]
    low = torch.stack([p.amin(1) for p in parts], 1).clamp(max=0)
    high = torch.stack([p.amax(1) for p in parts], 1).clamp(min=0)
    if symmetric:
        low, high = -high.maximum(-low), high.maximum(-low)
    scales = ((high - low) / top).half()
    zeros = torch.full_like(low, (top + 1) / 2) if symmetric else (-low / scales).round()
    zeros[0] *= symmetric  # a zero point of 0 is a special case in GPTQ's first format
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
    return codes, scales, zeros, groups, (codes - zeros[:, groups]) * scales[:, groups]


def gptq(weight, bits=4, group_size=128, desc_act=False, sym=False, checkpoint_format="gptq"):
    codes, scales, zeros, groups, values = on_grid(weight, bits, group_size, desc_act, sym)
    return values, {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros.T - int(checkpoint_format == "gptq"), bits),
        "scales": scales.T,
        "g_idx": groups.int(),
        "bias": torch.zeros(len(weight), dtype=torch.float16),
    }


def awq(weight, bits=4, group_size=128):
    def interleaved(values):
        return words(values.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), bits)

    codes, scales, zeros, _, values = on_grid(weight, bits, group_size)
    parts = {"qweight": interleaved(codes.T), "qzeros": interleaved(zeros.T), "scales": scales.T}
    return values, parts


def chatglm(weight, bits=4):
    scales = (weight.abs().amax(1) / (2 ** (bits - 1) - 1)).half()
    codes = (weight / scales[:, None]).round().to(torch.int8)
    packed = codes[:, ::2] << 4 | codes[:, 1::2] & 15 if bits == 4 else codes
    return codes * scales[:, None].float(), {"weight": packed, "weight_scale": scales}


def quantise(folder, tool, twin=None, **how):
    """In place. `twin` gets a copy of the folder's weights in which the values are floats."""
    old = next(p for p in folder.iterdir() if p.name in ("model.safetensors", "pytorch_model.bin"))
    weights = torch.load(old) if old.suffix == ".bin" else load_file(old)
    config = json.loads((folder / "config.json").read_text())
    turned, saved, floats = config["model_type"] == "gpt2", {}, {}
    for name, weight in weights.items():
        inner = any(part.isdigit() for part in name.split("."))
        if inner and weight.dim() == 2 and len(weight) > 8:
            values, parts = tool((weight.T if turned else weight).float(), **how)
            saved = {name.removesuffix("weight") + k: v for k, v in parts.items()} | saved
            floats[name] = (values.T if turned else values).contiguous()
        else:
            saved[name] = floats[name] = weight
    old.unlink()
    save_file({k: v.contiguous() for k, v in saved.items()}, folder / "model.safetensors")
    if twin:
        (twin / old.name).unlink()
        save_file(floats, twin / "model.safetensors")
    how = {"bits": 4, **how}
    if tool is chatglm:
        config["quantization_bit"] = how["bits"]
    else:
        config["quantization_config"] = {"quant_method": tool.__name__, "group_size": 128, **how}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
