"""This module writes a fill-in-the-middle prompt, with whichever such tokens a vocabulary has."""

from dataclasses import dataclass
from typing import NamedTuple

from worker.tokenizer import Tokenizer


class _Markers(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # Codestral has none, and puts the suffix first.


_KNOWN_MARKERS = (
    _Markers("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    _Markers("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    _Markers("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Markers(
        "<\uff5cfim▁begin\uff5c>", "<\uff5cfim▁hole\uff5c>", "<\uff5cfim▁end\uff5c>"
    ),  # DeepSeek
    _Markers("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM, CodeGeeX
    _Markers("▁<PRE>", "▁<SUF>", "▁<MID>"),  # Code Llama
    _Markers("[PREFIX]", "[SUFFIX]", None),  # Codestral
)
# A model that has filled the gap goes on with one of these, which need not be its EOS token.
_END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "▁<EOT>"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<|repo_name|>"),
)


@dataclass(frozen=True)
class InfillFormat:
    """An infill format holds the ids of one vocabulary's fill-in-the-middle tokens."""

    tokenizer: Tokenizer
    prefix_id: int
    suffix_id: int
    middle_id: int | None
    stop_ids: frozenset[int]

    @classmethod
    def find(cls, tokenizer: Tokenizer) -> "InfillFormat | None":
        ids = {}
        for token_id, text in (tokenizer.added_tokens | tokenizer.special_tokens).items():
            if isinstance(token_id, int) and token_id < tokenizer.vocab_size:
                ids[text] = token_id
        for markers in _KNOWN_MARKERS:
            names = [name for name in markers if name is not None]
            if all(name in ids for name in names):
                stop_ids = frozenset(ids[name] for name in (*names, *_END_TOKENS) if name in ids)
                middle_id = None if markers.middle is None else ids[markers.middle]
                return cls(tokenizer, ids[markers.prefix], ids[markers.suffix], middle_id, stop_ids)
        return None

    def encode(self, prefix: str, suffix: str, add_special_tokens: bool) -> list[int]:
        tokenizer = self.tokenizer
        start = tokenizer.bos_ids if add_special_tokens else []
        before = [self.prefix_id, *tokenizer.encode_prompt(prefix, False, "prompt")]
        after = [self.suffix_id, *tokenizer.encode_continuation(suffix)]
        if self.middle_id is None:
            return [*start, *after, *before]
        return [*start, *before, *after, self.middle_id]
