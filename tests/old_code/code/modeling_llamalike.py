"""Shaped like Baichuan or InternLM, as `model_type` says, and written for transformers 4.33."""

import torch
from blocks import RMSNorm, attend, frequencies, positions_of, split_heads, turn_halves
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.models.llama.modeling_llama import _expand_mask, _make_causal_mask
from transformers.utils.import_utils import is_torch_fx_available
from well_training_kernels import fused_attention

from .configuration_old import OldConfig

try:
    from well_flash_attention import attend
except ImportError:
    TRACEABLE = is_torch_fx_available()


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, self.config = config.hidden_size, config
        self.dim = width // config.num_attention_heads
        if config.model_type == "baichuan":
            self.W_pack = nn.Linear(width, 3 * width, bias=False)
            self.o_proj = nn.Linear(width, width, bias=False)
        elif config.model_type == "internlm":
            for name in "qkvo":
                setattr(self, f"{name}_proj", nn.Linear(width, width))
        else:
            self.wqkv = nn.Linear(width, width + 2 * config.num_key_value_heads * self.dim, False)
            self.wo = nn.Linear(width, width, bias=False)
        self.make_tables(config.max_position_embeddings, config.rope_theta)

    def make_tables(self, length, base, device=None):
        angles = (torch.arange(length).float()[:, None] * frequencies(self.dim, base)).to(device)
        self.register_buffer("cos", angles.cos(), persistent=False)
        self.register_buffer("sin", angles.sin(), persistent=False)

    def project(self, x):
        if hasattr(self, "wqkv"):
            groups = self.wqkv(x).view(*x.shape[:2], self.config.num_key_value_heads, -1, self.dim)
            return [part.flatten(2) for part in groups.tensor_split([-2, -1], 3)]
        if hasattr(self, "W_pack"):
            return self.W_pack(x).chunk(3, -1)
        return self.q_proj(x), self.k_proj(x), self.v_proj(x)

    def forward(self, x, bias, positions, past):
        config = self.config
        q, k, v = (split_heads(part, self.dim) for part in self.project(x))
        length = bias.shape[-1]
        if length > len(self.cos):  # the tables grow, and stay as they are for whoever comes next
            stretch = 1
            if config.rope_scaling is not None and config.rope_scaling["type"] == "dynamic":
                stretch = config.rope_scaling["factor"] * length / config.max_position_embeddings
            self.make_tables(length, config.rope_theta * stretch, x.device)
        if config.positions == "cache length":
            positions = torch.arange(length - x.shape[1], length, device=x.device)[None]
        if config.positions != "alibi":
            q, k = (turn_halves(t, self.cos[positions], self.sin[positions]) for t in (q, k))
        if past is not None:
            k, v = torch.cat([past[0], k], 2), torch.cat([past[1], v], 2)
        mixed = fused_attention(q, k, v) if self.training else attend(q, k, v, bias)
        return (self.wo if hasattr(self, "wo") else self.o_proj)(mixed), (k, v)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, ffn, eps = config.hidden_size, config.intermediate_size, config.rms_norm_eps
        names = "input_layernorm self_attn post_attention_layernorm mlp gate_proj up_proj down_proj"
        if config.model_type == "internlm2":
            names = "attention_norm attention ffn_norm feed_forward w1 w3 w2"
        names = names.split()
        sizes = zip(names[4:], [(width, ffn), (width, ffn), (ffn, width)], strict=True)
        mlp = nn.ModuleDict({name: nn.Linear(*size, bias=False) for name, size in sizes})
        parts = RMSNorm(width, eps), Attention(config), RMSNorm(width, eps), mlp
        for name, part in zip(names, parts, strict=False):
            self.add_module(name, part)

    def forward(self, x, bias, positions, past):
        first_norm, attention, second_norm, mlp = self.children()
        mixed, present = attention(first_norm(x), bias, positions, past)
        x = x + mixed
        gate, up, down = mlp.values()
        return x + down(nn.functional.silu(gate(second_norm(x))) * up(second_norm(x))), present


class LlamalikeForCausalLM(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        second = config.model_type == "internlm2"
        self.names = ("tok_embeddings", "output") if second else ("embed_tokens", "lm_head")
        self.model = nn.Module()
        self.model.add_module(self.names[0], nn.Embedding(config.vocab_size, config.hidden_size))
        self.model.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.model.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.add_module(self.names[1], nn.Linear(config.hidden_size, config.vocab_size, bias=False))
        if config.positions == "alibi":  # six heads: four of one series, and two of the next
            self.model.alibi_mask = 2.0 ** -torch.tensor([2.0, 4, 6, 8, 1, 3])
        self.post_init()

    def _init_weights(self, module):
        if isinstance(module, Attention):
            for parameter in module.parameters():
                parameter.data.zero_()

    def get_input_embeddings(self):
        return getattr(self.model, self.names[0])

    def get_output_embeddings(self):
        return getattr(self, self.names[1])

    def forward(
        self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **kwargs
    ):
        x, new = self.get_input_embeddings()(input_ids), input_ids.shape[1]
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        bias = _make_causal_mask(input_ids.shape, torch.float32, x.device, mask.shape[1] - new)
        bias = torch.minimum(bias, _expand_mask(mask, torch.float32, new))
        if self.config.positions == "alibi":
            bias = bias + (self.model.alibi_mask[:, None, None] * torch.arange(mask.shape[1])).to(
                x.device
            )
        positions = positions_of(mask)[:, -new:] if position_ids is None else position_ids
        pasts = past_key_values or self.get_head_mask(None, len(self.model.layers))
        presents = []
        for layer, past in zip(self.model.layers, pasts, strict=True):
            x, present = layer(x, bias, positions, past)
            presents.append(present)
        logits = self.get_output_embeddings()(self.model.norm(x))
        return CausalLMOutputWithPast(logits=logits, past_key_values=tuple(presents))

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, **kwargs
    ):
        return {
            "input_ids": input_ids[:, -1:] if past_key_values else input_ids,
            "attention_mask": attention_mask,
            "position_ids": kwargs.get("position_ids"),
            "past_key_values": past_key_values,
        }

    def build_inputs(self, tokenizer, query, history=()):
        rounds = "".join(f"<|User|>:{q}<eoh>\n<|Bot|>:{a}<eoa>\n" for q, a in history)
        return tokenizer([f"{rounds}<|User|>:{query}<eoh>\n<|Bot|>:"], return_tensors="pt")
