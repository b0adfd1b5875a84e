"""Shares a weight in its constructor, where transformers is not told of it."""

from torch import nn

from .modeling_llamalike import LlamalikeForCausalLM


class Model(LlamalikeForCausalLM):
    _keys_to_ignore_on_load_missing = ["twin.weight"]  # noqa: RUF012

    def __init__(self, config):
        super().__init__(config)
        self.twin = nn.Embedding(config.vocab_size, config.hidden_size)
        self.twin.weight = self.model.embed_tokens.weight

    def get_input_embeddings(self):
        return getattr(self, "twin", self.model.embed_tokens)
