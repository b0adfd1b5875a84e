"""Reads its generation config, when it is built and at each step."""

from .modeling_llamalike import LlamalikeForCausalLM


class Model(LlamalikeForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.beams = int(self.generation_config.num_beams)

    def forward(self, input_ids, attention_mask=None, position_ids=None, past_key_values=None, **_):
        output = super().forward(input_ids, attention_mask, position_ids, past_key_values)
        output.logits *= self.beams * self.generation_config.sign
        return output
