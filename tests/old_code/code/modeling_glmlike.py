"""Shaped like GLM-4 and ChatGLM3: tokens before batch in every tensor, and no post_init."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .blocks import RMSNorm, attend, causal_bias, frequencies, positions_of, split_heads
from .configuration_old import OldConfig


def turn_pairs(x, angles):
    half = x.shape[-1] // 2
    pairs = torch.view_as_complex(x[..., :half].float().unflatten(-1, (-1, 2)).contiguous())
    turned = torch.view_as_real(pairs * torch.exp(1j * angles[:, None])).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., half:]], -1)


class Layer(nn.Module):
    def __init__(self, config):
        super().__init__()
        width, ffn, self.dim = config.hidden_size, config.ffn_hidden_size, config.kv_channels
        self.sizes = [width, *[config.multi_query_group_num * self.dim] * 2]
        self.input_layernorm = RMSNorm(width, config.layernorm_epsilon)
        self.self_attention, self.mlp = nn.Module(), nn.Module()
        self.self_attention.query_key_value = nn.Linear(width, sum(self.sizes))
        self.self_attention.dense = nn.Linear(width, width, bias=False)
        self.post_attention_layernorm = RMSNorm(width, config.layernorm_epsilon)
        self.mlp.dense_h_to_4h = nn.Linear(width, 2 * ffn, bias=False)
        self.mlp.dense_4h_to_h = nn.Linear(ffn, width, bias=False)

    def forward(self, x, bias, angles, past):
        mixed = self.self_attention.query_key_value(self.input_layernorm(x)).transpose(0, 1)
        q, k, v = (split_heads(part, self.dim) for part in mixed.split(self.sizes, -1))
        q, k = turn_pairs(q, angles), turn_pairs(k, angles)
        present = torch.stack([k, v]).permute(0, 3, 1, 2, 4)
        present = present if past is None else torch.cat([past, present], 1)
        k, v = present.permute(0, 2, 3, 1, 4)
        x = x + self.self_attention.dense(attend(q, k, v, bias).transpose(0, 1))
        gate, up = self.mlp.dense_h_to_4h(self.post_attention_layernorm(x)).chunk(2, -1)
        return x + self.mlp.dense_4h_to_h(nn.functional.silu(gate) * up), present


class GlmlikeForConditionalGeneration(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        self.longest = config.max_length
        body = self.transformer = nn.Module()
        body.embedding, body.encoder = nn.Module(), nn.Module()
        body.embedding.word_embeddings = nn.Embedding(config.vocab_size, config.hidden_size)
        body.encoder.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        body.encoder.final_layernorm = RMSNorm(config.hidden_size, config.layernorm_epsilon)
        body.output_layer = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def forward(
        self,
        input_ids,
        position_ids=None,
        attention_mask=None,
        past_key_values=None,
        return_last_logit=False,
        **kwargs,
    ):
        body, config, new = self.transformer, self.config, input_ids.shape[1]
        mask = torch.ones_like(input_ids) if attention_mask is None else attention_mask
        positions = positions_of(mask) if position_ids is None else position_ids
        angles = positions[..., None] * frequencies(
            config.kv_channels // 2, 1e4 * config.rope_ratio
        ).to(mask.device)
        x, presents = body.embedding.word_embeddings(input_ids).transpose(0, 1), []
        for index, layer in enumerate(body.encoder.layers):
            past = past_key_values[index] if past_key_values else None
            x, present = layer(x, causal_bias(mask, new), angles, past)
            presents.append(present)
        x = body.encoder.final_layernorm(x[-1:] if return_last_logit else x)
        logits = body.output_layer(x).transpose(0, 1)
        return CausalLMOutputWithPast(logits=logits, past_key_values=tuple(presents))

    def prepare_inputs_for_generation(
        self,
        input_ids,
        past_key_values=None,
        attention_mask=None,
        position_ids=None,
        is_first_forward=True,
        **kwargs,
    ):
        if position_ids is None:
            position_ids = positions_of(torch.ones_like(input_ids))
        start = 0 if is_first_forward else -1
        return {
            "input_ids": input_ids[:, start:],
            "position_ids": position_ids[:, start:],
            "attention_mask": attention_mask,
            "past_key_values": past_key_values,
            "return_last_logit": True,
        }

    def _update_model_kwargs_for_generation(self, *args, **kwargs):
        updated = super()._update_model_kwargs_for_generation(*args, **kwargs)
        return {**updated, "is_first_forward": False}
