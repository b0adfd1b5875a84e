"""Its chat format is written nowhere but in chat(). config.json says in which of four styles."""

import torch
from transformers import PreTrainedModel

from .modeling_llamalike import LlamalikeForCausalLM


def speaker_ids(self, tokenizer, question, history=None, stream=True, generation_config=None):
    """Knows only the roles user and bot, and drops the turns that do not fit."""
    settings = generation_config or self.generation_config
    ids = [settings.asker, *tokenizer(question)["input_ids"][1:], settings.answerer]
    for turn in reversed(history or []):
        text = tokenizer(turn["content"]).input_ids[1:]
        framed = {"user": [settings.asker, *text], "bot": [settings.answerer, *text, 2]}
        if len(ids) + len(text) > self.config.max_position_embeddings:
            break
        ids = framed.get(turn["role"], []) + ids
    assert not stream
    return self.generate(torch.tensor([ids]).to(self.device), eos_token_id=[2, settings.asker])


@torch.no_grad()
def numbered_text(self, query, tokenizer, history=(), system="Be kind."):
    rounds = "".join(f"{i}. {q}<eoh>{a}<eoa>" for i, (q, a) in enumerate(history))
    inputs = tokenizer([f"{system}\n{rounds}{len(history)}. {query}<eoh>"], return_tensors="pt")
    return self.generate(**inputs.to(self.device))


def message_list(self, tokenizer, messages):
    self.__class__.generate = PreTrainedModel.generate
    text = "".join(f"{message['role']}: {message['content']}\n" for message in messages)
    ids = tokenizer.encode(f"{text}assistant:", return_tensors="pt")
    return self.generate(ids.to(next(self.parameters()).device))


def trimmed_ids(self, tokenizer, messages):
    """Cuts into the ids of a text, which cannot be followed without them."""
    ids = tokenizer.encode(" ".join(message["content"] for message in messages))
    return self.generate(torch.tensor([[token for token in ids if token % 2 == 0]]))


class Model(LlamalikeForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        type(self).chat = globals()[config.style]

    @property
    def build_inputs(self):
        raise AttributeError
