"""A decoder of one layer, whose parts are picked at random. Its matrices have no values."""

import random
from dataclasses import replace

import torch

from worker.model.rope import Rotary, alibi_slopes
from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    CausalConv,
    ClampedSwiglu,
    Decoder,
    Heads,
    Layer,
    LinearAttention,
    Norm,
    Projection,
    Residual,
    ShortConv,
    Vector,
)


def random_decoder(seed, dtype, device, **given):
    dice = random.Random(seed)
    torch.manual_seed(seed)

    def pick(name, *choices):
        return given.get(name, dice.choice(choices))

    def matrices(*outputs, inputs=1):
        weight = torch.zeros(1, dtype=dtype, device=device)
        return tuple(Projection("", None, inputs, size, weight, None) for size in outputs)

    def vector(*shape):
        return Vector("", torch.randn(shape).to(device, dtype))

    def norm(span, spans=1):
        weight, bias = (1 + 0.3 * torch.randn(2, span * spans)).to(device, dtype)
        centred = pick("centred", True, False)
        return Norm("", span, weight, pick("bias", bias, None), 1e-3, centred)

    kv, group, dim = pick("kv", 1, 2, 3), pick("group", 1, 2, 3, 20), pick("dim", 10, 16, 80, 128)
    queries = kv * group * dim
    if pick("interleaved", False, False, True):
        heads = Heads(
            kv * group, kv, dim, *[n * dim for n in (group + 2, group, group + 1, group + 2)]
        )
        qkv = matrices(queries + 2 * kv * dim)
    else:
        heads = Heads(kv * group, kv, dim, group * dim, queries, queries + kv * dim, dim)
        qkv = matrices(*dice.choice([(queries, kv * dim, kv * dim), (queries + 2 * kv * dim,)]))
    turned, rope = (
        pick("turned", dim, dim, dim // 4 * 2, 0),
        {"rope_type": "default", "rope_theta": 50},
    )
    attention = Attention(
        qkv,
        *matrices(1),
        heads,
        dice.uniform(0.05, 0.5),
        pick("q_norm", None, norm(dim), norm(dim, kv * group), norm(queries)),
        None,
        Rotary(turned, pick("adjacent", True, False), rope, 64) if turned else None,
        alibi_slopes(heads.num_heads, 8).to(device) if pick("alibi", False, False, True) else None,
        pick("clip", 0, 0, 1.5),
        pick("cap", 0, 0, 2.0),
        pick("window", 0, 0, 5, 33, 200),
        sinks=vector(heads.num_heads) if given.get("sinks", seed % 2) else None,
    )
    ffn, activated = pick("ffn", 7, 128, 1100), pick("activated", None, 0, 1)
    up = matrices(*([ffn] if activated is None else dice.choice([[ffn, ffn], [2 * ffn]])))
    activation = given.get("activation", Activation.__args__[seed % 5])
    dense = MLP(up, *matrices(1, inputs=ffn), activation, activated)
    if activated is not None and given.get("clamped", seed % 4 == 3):
        clamped = ClampedSwiglu(alpha=1.7, limit=1.5)
        dense = replace(dense, up=matrices(2 * ffn), interleaved=True, clamped=clamped)
    around = Residual(norm(pick("width", 24, 64, 1000)), None)
    return Decoder(
        *matrices(1), (Layer(attention, around, dense, None, around, False),), None, *up[:1]
    )


RECURRENT_KINDS = ("delta rule", "mamba", "short conv")


def random_recurrent_decoder(seed, dtype, device, kind, key_dim=None, value_dim=None):
    decoder = random_decoder(seed, dtype, device)
    dice = random.Random(seed)

    def vector(*shape):
        return Vector("", (0.5 * torch.randn(shape)).to(device, dtype))

    def matrix(inputs, outputs):
        return replace(decoder.embedding, in_features=inputs, out_features=outputs)

    num_key_heads = dice.choice([1, 2])
    num_heads = num_key_heads * dice.choice([1, 3])
    key_dim = key_dim or dice.choice([6, 16, 40])
    value_size = num_heads * (value_dim or dice.choice([8, 32, 50]))
    key_size = num_key_heads * key_dim
    num_channels = value_size if kind == "short conv" else 2 * key_size + value_size
    bias = dice.choice([None, vector(num_channels)])
    conv = CausalConv(vector(num_channels, 1, dice.choice([3, 4])), bias, kind != "short conv")
    if kind == "short conv":
        mixer = ShortConv((matrix(1, 3 * num_channels),), conv, matrix(value_size, 1))
    else:
        sizes = [num_channels, value_size, num_heads, num_heads]
        conv_columns, gate, a, b = torch.randperm(sum(sizes)).to(device).split(sizes)
        mixer = LinearAttention(
            inputs=(matrix(1, sum(sizes)),),
            conv=conv,
            out=matrix(value_size, 1),
            num_heads=num_heads,
            num_key_heads=num_key_heads,
            key_dim=key_dim,
            conv_columns=conv_columns,
            gate_columns=gate,
            a_columns=a,
            b_columns=b if kind == "delta rule" else None,
            q_offset=0,
            k_offset=key_size,
            v_offset=2 * key_size,
            a_log=vector(num_heads),
            dt_bias=vector(num_heads),
            skip=vector(num_heads) if kind == "mamba" else None,
            norm=decoder.layers[0].mixer_residual.pre_norm,
            gate_before_norm=kind == "mamba",
        )
    return replace(decoder, layers=(replace(decoder.layers[0], mixer=mixer),))
