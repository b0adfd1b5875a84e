"""Multiplies by its weights a slice at a time, as code does for `pretraining_tp`."""

import torch
from torch import nn

from .modeling_llamalike import LlamalikeForCausalLM


class Sliced(nn.Linear):
    def forward(self, x):
        return torch.cat([nn.functional.linear(x, rows) for rows in self.weight.split(32)], -1)


class Model(LlamalikeForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                module.__class__ = Sliced
