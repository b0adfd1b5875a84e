"""Reads checkpoints that an earlier version of itself wrote, in each of the three usual ways."""

from torch import nn

from .blocks import RMSNorm
from .modeling_llamalike import LlamalikeForCausalLM


class OffsetNorm(RMSNorm):
    """Its weight is stored under the same name, less one."""

    def _load_from_state_dict(self, state_dict, prefix, *args):
        if prefix + "weight" in state_dict:
            self.weight.data.copy_(state_dict[prefix + "weight"] + 1)


class Mlp(nn.ModuleDict):
    def _load_from_state_dict(self, state_dict, prefix, *args):
        if prefix + "fc_in.weight" in state_dict:
            state_dict[prefix + "up_proj.weight"] = state_dict.pop(prefix + "fc_in.weight")
        super()._load_from_state_dict(state_dict, prefix, *args)


class Model(LlamalikeForCausalLM):
    _keys_to_ignore_on_load_missing = [""]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model.norm = OffsetNorm(config.hidden_size, config.rms_norm_eps)
        for layer in self.model.layers:
            layer.mlp = Mlp(dict(layer.mlp.items()))
        self._register_load_state_dict_pre_hook(self.turn_head)

    def turn_head(self, state_dict, prefix, *args):
        if prefix + "readout" in state_dict:
            state_dict[prefix + "lm_head.weight"] = state_dict.pop(prefix + "readout").T
