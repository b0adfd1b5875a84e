"""A decoder of one layer, whose parts are picked at random. Its matrices have no values."""

import random

import torch

from worker.model.rope import Rotary, alibi_slopes
from worker.model.spec import (
    MLP,
    Activation,
    Attention,
    Decoder,
    Heads,
    Layer,
    Norm,
    Projection,
    Residual,
)


def random_decoder(seed, dtype, device, **given):
    dice = random.Random(seed)
    torch.manual_seed(seed)

    def pick(name, *choices):
        return given.get(name, dice.choice(choices))

    def matrices(*outputs, inputs=1):
        weight = torch.zeros(1, dtype=dtype, device=device)
        return tuple(Projection("", None, inputs, size, weight, None) for size in outputs)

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
    )
    ffn, activated = pick("ffn", 7, 128, 1100), pick("activated", None, 0, 1)
    up = matrices(*([ffn] if activated is None else dice.choice([[ffn, ffn], [2 * ffn]])))
    activation = given.get("activation", Activation.__args__[seed % 5])
    dense = MLP(up, *matrices(1, inputs=ffn), activation, activated)
    around = Residual(norm(pick("width", 24, 64, 1000)), None)
    return Decoder(
        *matrices(1), (Layer(attention, around, dense, None, around, False),), None, *up[:1]
    )
