"""A tiktoken tokenizer whose tokens are bytes, as GLM-4's are."""

import base64
from pathlib import Path
from typing import ClassVar

import tiktoken
from transformers import PreTrainedTokenizer


class BytesTokenizer(PreTrainedTokenizer):
    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **kwargs):
        self.tokens = [base64.b64decode(line) for line in Path(vocab_file).read_text().split()]
        self.ranks = {token: rank for rank, token in enumerate(self.tokens)}
        self.encoding = tiktoken.Encoding(
            "well", pat_str=r" ?\w+| ?[^\w\s]+|\s", mergeable_ranks=self.ranks, special_tokens={}
        )
        super().__init__(**kwargs)

    @property
    def vocab_size(self):
        return len(self.tokens)

    def get_vocab(self):
        return {**self.ranks, **self.added_tokens_encoder}

    def _tokenize(self, text):
        return [self.tokens[rank] for rank in self.encoding.encode(text)]

    def _convert_token_to_id(self, token):
        return self.ranks[token]

    def _convert_id_to_token(self, index):
        return self.tokens[index]

    def convert_tokens_to_string(self, tokens):
        return b"".join(tokens).decode(errors="replace")

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return self.convert_tokens_to_ids(["[gMASK]", "<sop>"]) + token_ids_0
