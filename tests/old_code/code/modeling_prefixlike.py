"""Like ChatGLM-6B: the prompt sees all of itself, positions are 2-D, and True hides a key."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from .blocks import attend, frequencies, split_heads, turn_halves
from .configuration_old import OldConfig


class PrefixlikeForConditionalGeneration(PreTrainedModel):
    config_class = OldConfig

    def __init__(self, config):
        super().__init__(config)
        width, half = config.hidden_size, {"dtype": torch.half}
        self.words = nn.Embedding(config.vocab_size, width, **half)
        self.layers = nn.ModuleList(nn.Linear(width, 3 * width, **half) for _ in range(2))
        self.norm = nn.LayerNorm(width)
        self.register_buffer("gain", torch.ones(1).half(), persistent=False)
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False, **half)

    def layout(self, input_ids):
        at = torch.arange(input_ids.shape[1])
        starts = torch.tensor([[row.index(self.config.bos_token_id)] for row in input_ids.tolist()])
        positions = torch.stack([at.minimum(starts - 1), (at - starts + 1).clamp(min=0)], 1)
        hidden = ((at > at[:, None]) & (at >= starts[..., None]))[:, None]
        return positions.to(input_ids.device), hidden.to(input_ids.device)

    def forward(
        self, input_ids, position_ids=None, attention_mask=None, past_key_values=None, **kwargs
    ):
        if past_key_values is None:
            position_ids, attention_mask = self.layout(input_ids)
        bias = torch.zeros(()) if attention_mask is None else -1e9 * attention_mask
        angles = (
            (position_ids[..., None] * frequencies(8).to(input_ids.device))
            .transpose(1, 2)
            .flatten(2)
        )
        x, presents = self.words(input_ids) * self.gain, []
        for index, layer in enumerate(self.layers):
            q, k, v = (split_heads(part, 16) for part in layer(self.norm(x)).chunk(3, -1))
            angles = angles.to(q.device)
            q, k = (turn_halves(t, angles.cos(), angles.sin()) for t in (q, k))
            if past_key_values is not None:
                k, v = (
                    torch.cat(pair, 2) for pair in zip(past_key_values[index], (k, v), strict=True)
                )
            presents.append((k, v))
            x = x.to(q.device) + attend(q, k, v, bias.to(q.device))
        return CausalLMOutputWithPast(
            logits=self.lm_head(self.norm(x)), past_key_values=tuple(presents)
        )

    def prepare_inputs_for_generation(
        self, input_ids, past_key_values=None, attention_mask=None, position_ids=None, **kwargs
    ):
        if past_key_values is None:
            return {"input_ids": input_ids}
        positions = self.layout(input_ids)[0] if position_ids is None else position_ids
        own_mask = attention_mask is not None and attention_mask.dtype == torch.bool
        return {
            "input_ids": input_ids[:, -1:],
            "position_ids": positions[..., -1:],
            "attention_mask": attention_mask[:, :, -1:] if own_mask else None,
            "past_key_values": past_key_values,
        }
