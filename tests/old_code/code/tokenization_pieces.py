"""SentencePiece tokenizers as they were written for transformers 4.33."""

from typing import ClassVar

import sentencepiece
from transformers import PreTrainedTokenizer


class LateTokenizer(PreTrainedTokenizer):
    """Loads its vocabulary after the base constructor."""

    vocab_files_names: ClassVar = {"vocab_file": "tokenizer.model"}

    def __init__(self, vocab_file, **kwargs):
        super().__init__(**kwargs)
        self.pieces = sentencepiece.SentencePieceProcessor(model_file=vocab_file)

    @property
    def vocab_size(self):
        return len(self.pieces)

    def get_vocab(self):
        return {self._convert_id_to_token(i): i for i in range(self.vocab_size)}

    def _tokenize(self, text):
        return self.pieces.encode(text, out_type=str)

    def _convert_token_to_id(self, token):
        return self.pieces.piece_to_id(token)

    def _convert_id_to_token(self, index):
        return self.pieces.id_to_piece(index)

    def convert_tokens_to_string(self, tokens):
        return self.pieces.decode_pieces(tokens)

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [self.bos_token_id, *token_ids_0]


class PrefixTokenizer(LateTokenizer):
    """Ends every prompt with two tokens that its model cannot do without."""

    @property
    def gmask_token_id(self):
        return self.convert_tokens_to_ids("[gMASK]")

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [*token_ids_0, self.gmask_token_id, self.bos_token_id]


class RoundTokenizer(LateTokenizer):
    def build_prompt(self, query, history=()):
        return "".join(f"Q: {q}\nA: {a}\n" for q, a in history) + f"Q: {query}\nA:"


class RoleTokenizer(LateTokenizer):
    """Keeps its control tokens to itself, behind read-only properties."""

    def __init__(self, vocab_file, **kwargs):
        self.pieces = sentencepiece.SentencePieceProcessor(model_file=vocab_file)
        roles = ("system", "user", "assistant", "observation")
        self.special_tokens = {f"<|{r}|>": len(self.pieces) + i for i, r in enumerate(roles)}
        PreTrainedTokenizer.__init__(self, **kwargs)

    @property
    def eos_token(self):
        return "</s>"

    @property
    def pad_token(self):
        return "<unk>"

    @property
    def vocab_size(self):
        return len(self.pieces) + len(self.special_tokens)

    def get_command(self, token):
        return self.special_tokens[token]

    def _convert_id_to_token(self, index):
        names = {i: name for name, i in self.special_tokens.items()}
        return names.get(index) or ("" if index < 3 else self.pieces.id_to_piece(index))

    def build_inputs_with_special_tokens(self, token_ids_0, token_ids_1=None):
        return [1, *token_ids_0]

    def build_chat_input(self, query, history=(), role="user"):
        ids = []
        for turn in [*history, {"role": role, "content": query}]:
            ids += [self.get_command(f"<|{turn['role']}|>"), *self.pieces.encode(turn["content"])]
        ids.append(self.get_command("<|assistant|>"))
        return self.batch_encode_plus([ids], return_tensors="pt", is_split_into_words=True)

    def _pad(
        self,
        encoded_inputs,
        max_length=None,
        padding_strategy=None,
        pad_to_multiple_of=None,
        return_attention_mask=None,
    ):
        return encoded_inputs
