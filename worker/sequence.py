"""A sequence is one prompt and the tokens that have been generated after it."""

from array import array
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from worker.sampling.metadata import TokenParams
from worker.sampling.params import FloatArray

# Entry i is the page that holds positions [16 i, 16 i + 16) of a sequence.
PageTable: TypeAlias = "array[int]"

IntArray = npt.NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    """This is all that the decoder gets of one image. Each array has a row for each token."""

    digest: bytes  # The prefix cache tells images apart by this, since their token ids are alike.
    embeds: FloatArray
    # Qwen3-VL adds one of these to the hidden states after each of its first layers (DeepStack).
    layer_addends: tuple[FloatArray, ...] = ()
    # With M-RoPE, this has the position by which each pair of a head is rotated, counted from the
    # image's first. The text after the image goes on from the largest.
    rope_positions: IntArray | None = None
    # Gemma's image tokens attend to each other both ways, in some or all of its layers.
    bidirectional_in_full_layers: bool = False
    bidirectional_in_window_layers: bool = False

    @property
    def is_bidirectional(self) -> bool:
        return self.bidirectional_in_full_layers or self.bidirectional_in_window_layers

    @property
    def nbytes(self) -> int:
        return self.embeds.nbytes * (1 + len(self.layer_addends))


@dataclass(frozen=True, eq=False)
class PlacedImage:
    """This is an image within a prompt. There may be text tokens between its own."""

    features: ImageFeatures
    positions: IntArray

    @property
    def start(self) -> int:
        return int(self.positions[0])

    @property
    def end(self) -> int:
        return int(self.positions[-1]) + 1


@dataclass(frozen=True, eq=False)
class SequenceInfo:
    """This is all that a runner may know of a sequence. Its identity is the sequence's key.

    The engine only ever appends to `tokens`, and only between steps.
    """

    tokens: list[int]
    prompt_length: int | None = None  # None means that all the tokens are prompt.
    cache_salt: bytes = b""  # Only sequences with the same salt share cached prefixes.
    adapter: int = 0  # This is the index of its LoRA adapter, where 0 is the base model.
    images: tuple[PlacedImage, ...] = ()

    def chunk_end_near(self, start: int, end: int) -> int:
        """Return where a prefill chunk may end. It must not split a bidirectional image."""
        for image in self.images:
            if image.features.is_bidirectional and image.start < end < image.end:
                return image.start if image.start > start else image.end
        return end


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
