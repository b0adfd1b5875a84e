"""Shaped like Phi-3.5, and written for transformers 4.44: Cache objects, and LongRoPE."""

import math

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicCache
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .blocks import RMSNorm, attend, causal_bias, positions_of, split_heads, turn_halves
from .configuration_old import OldConfig


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, ffn = config.hidden_size, config.intermediate_size
        self.dim = width // config.num_attention_heads
        self.input_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.self_attn, self.mlp = nn.Module(), nn.Module()
        self.self_attn.qkv_proj = nn.Linear(width, 3 * width, bias=False)
        self.self_attn.o_proj = nn.Linear(width, width, bias=False)
        self.post_attention_layernorm = RMSNorm(width, config.rms_norm_eps)
        self.mlp.gate_up_proj = nn.Linear(width, 2 * ffn, bias=False)
        self.mlp.down_proj = nn.Linear(ffn, width, bias=False)

    def forward(self, x, bias, tables, cache, index):
        mixed = self.self_attn.qkv_proj(self.input_layernorm(x))
        q, k, v = (split_heads(part, self.dim) for part in mixed.chunk(3, -1))
        k, v = cache.update(turn_halves(k, *tables), v, index, {"sin": tables[1]})
        x = x + self.self_attn.o_proj(attend(turn_halves(q, *tables), k, v, bias))
        gate, up = self.mlp.gate_up_proj(self.post_attention_layernorm(x)).chunk(2, -1)
        return x + self.mlp.down_proj(nn.functional.silu(gate) * up)


class PhilikeForCausalLM(PreTrainedModel):
    config_class = OldConfig
    _supports_cache_class = True
    _tied_weights_keys = ["lm_head.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.model.layers = nn.ModuleList(Layer(config) for _ in range(config.num_hidden_layers))
        self.model.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    def get_input_embeddings(self):
        return self.model.embed_tokens

    def get_output_embeddings(self):
        return self.lm_head

    def tables(self, positions, length):
        config, original = self.config, self.config.original_max_position_embeddings
        factors = config.rope_scaling["long_factor" if length > original else "short_factor"]
        plain, _ = ROPE_INIT_FUNCTIONS["default"](config, positions.device)
        angles = positions[..., None] * plain / plain.new_tensor(factors)
        size = math.sqrt(1 + math.log(config.max_position_embeddings / original, original))
        return angles.cos() * size, angles.sin() * size

    def forward(self, input_ids, attention_mask=None, past_key_values=None, **kwargs):
        legacy, new = not isinstance(past_key_values, Cache), input_ids.shape[1]
        cache = DynamicCache.from_legacy_cache(past_key_values) if legacy else past_key_values
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        tables = self.tables(positions_of(mask)[:, -new:], cache.get_usable_length(new) + new)
        x = self.model.embed_tokens(input_ids)
        for index, layer in enumerate(self.model.layers):
            x = layer(x, causal_bias(mask, new), tables, cache, index)
        presents = cache.to_legacy_cache() if legacy else cache
        return CausalLMOutputWithPast(
            logits=self.lm_head(self.model.norm(x)), past_key_values=presents
        )

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, **kwargs
    ):
        cache, seen = past_key_values, 0
        if cache is not None:
            seen = cache.seen_tokens if isinstance(cache, Cache) else cache[0][0].shape[2]
        if seen <= self.config.original_max_position_embeddings < input_ids.shape[1]:
            cache, seen = None, 0
        return {
            "input_ids": input_ids[:, seen:],
            "attention_mask": attention_mask,
            "past_key_values": cache,
        }
