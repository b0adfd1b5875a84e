"""A sequence is one prompt and the tokens that have been generated after it."""

from array import array
from dataclasses import dataclass, field
from typing import TypeAlias

from worker.sampling.metadata import TokenParams

# Entry i is the page that holds positions [16 i, 16 i + 16) of a sequence.
PageTable: TypeAlias = "array[int]"


@dataclass(frozen=True, eq=False)
class SequenceInfo:
    """This is all that a runner may know of a sequence. Its identity is the sequence's key.

    The engine only ever appends to `tokens`, and only between steps.
    """

    tokens: list[int]
    prompt_length: int | None = None  # None means that all the tokens are prompt.
    cache_salt: bytes = b""  # Only sequences with the same salt share cached prefixes.
    adapter: int = 0  # This is the index of its LoRA adapter, where 0 is the base model.


@dataclass(eq=False)
class Sequence:
    """This is the state that the scheduler and the KV cache manager keep for a sequence."""

    info: SequenceInfo
    request_id: int = 0  # The sequences of one request share its part of the batch.
    # Other conversations are likely to share this many tokens, and no more. 0 means unknown.
    system_prompt_length: int = 0

    # The KV cache holds this many of the tokens.
    num_computed: int = 0
    # The prefix cache supplied this many when the sequence first ran. It is None until then.
    num_cached: int | None = None
    # Other sequences are waiting to reuse this one's prompt.
    is_awaited: bool = False

    # While prompt log-probabilities are wanted, this is the number of alternatives for each token.
    prompt_logprobs: int | None = None
    num_scored: int = 0  # This many prompt positions have their log-probabilities already.
    # The next token is sampled with these. They are uploaded to a GPU with the step's inputs.
    token_params: TokenParams = field(default_factory=TokenParams)

    # The rest belongs to the KV cache manager.
    page_tables: list[PageTable] = field(default_factory=list)  # Each KV cache group has one.
    page_hashes: list[bytes] = field(default_factory=list)  # These are computed on demand.
    num_published_pages: int = 0
    rope_regime: int = 0  # See RopeRegimes.regime_of.
    state_slot: int | None = (
        None  # It is set while a model with recurrent layers runs the sequence.
    )
    snapshot_positions: set[int] = field(default_factory=set)  # A prefill stops at each of these.

    @property
    def tokens(self) -> list[int]:
        return self.info.tokens

    @property
    def num_uncomputed(self) -> int:
        return len(self.info.tokens) - self.num_computed

    @property
    def max_cache_hit(self) -> int:
        """Return how many tokens the prefix cache may supply.

        Logits are not cached, so each position whose logits are wanted has to be computed.
        """
        if self.prompt_logprobs is not None:
            return self.num_scored
        return len(self.info.tokens) - 1
