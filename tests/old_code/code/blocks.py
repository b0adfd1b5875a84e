"""The arithmetic that the old-style models share."""

import torch
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width, eps):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x):
        scale = (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.weight * (x * scale).to(x.dtype)


def frequencies(dim, base=10000.0):
    return 1 / base ** (torch.arange(0, dim, 2).float() / dim)


def turn_halves(x, cos, sin):
    """x is [batch, heads, tokens, dim]; the tables are [batch, tokens, dim / 2]."""
    (a, b), cos, sin = x.chunk(2, -1), cos[:, None].to(x.dtype), sin[:, None].to(x.dtype)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def split_heads(x, dim):
    return x.unflatten(-1, (-1, dim)).transpose(1, 2)


def attend(q, k, v, bias):
    k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1) for t in (k, v))
    scores = (q @ k.transpose(2, 3)).float() / q.shape[-1] ** 0.5 + bias
    return (scores.softmax(-1).to(v.dtype) @ v).transpose(1, 2).flatten(2)


def causal_bias(padding, new):
    at = torch.arange(padding.shape[1], device=padding.device)
    return -1e9 * ((at > at[-new:, None]) | (padding == 0)[:, None, None])


def positions_of(mask):
    return (mask.cumsum(-1) - 1).clamp(min=0)
