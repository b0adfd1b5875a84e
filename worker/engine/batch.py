"""A `ForwardBatch` is all that a runner is told about one step."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import TypeVar

import numpy as np
import numpy.typing as npt

from streaming import TokenScore
from worker.engine.image_rows import ImageRows, last_visible_keys, rope_positions, rows_of_image
from worker.errors import TokenwellError
from worker.kv_cache.page_pool import PAGE_SIZE, pages_for
from worker.rope_regime import PositionSpan
from worker.sampling.metadata import Logits, TokenParams
from worker.sampling.params import FloatArray
from worker.sequence import PageTable, PlacedImage, SequenceInfo

Int32Array = npt.NDArray[np.int32]
Int64Array = npt.NDArray[np.int64]
ScalarT = TypeVar("ScalarT", bound=np.generic)

_GREEDY = TokenParams()


@dataclass(frozen=True, slots=True)
class Chunk:
    """A chunk is the consecutive tokens of one sequence that a forward computes."""

    sequence: SequenceInfo
    start: int  # This is the position of the first token. All earlier ones are in the KV cache.
    token_ids: tuple[int, ...]  # Any draft tokens come last.
    page_tables: tuple[PageTable, ...] = ()  # Each KV cache group has one, which reaches `end`.
    num_logits: int = 1  # This many of the last positions need logits.
    # A decode is a sequence's newest token, with or without a draft. Anything else is a prefill.
    is_decode: bool = False
    # If prompt log-probabilities are wanted, this is the number of alternatives for each token.
    prompt_logprobs: int | None = None
    is_awaited: bool = False  # Other sequences are waiting to reuse this one's prompt.
    token_params: TokenParams = _GREEDY
    state_slot: int = 0  # The recurrent layers keep the sequence's state here.
    images: tuple[PlacedImage, ...] = ()  # These are the sequence's. A draft model gets none.

    @property
    def size(self) -> int:
        return len(self.token_ids)

    @property
    def end(self) -> int:
        return self.start + len(self.token_ids)

    @property
    def has_draft(self) -> bool:
        return self.num_logits > 1

    @classmethod
    def of(
        cls,
        sequence: SequenceInfo,
        start: int = 0,
        end: int | None = None,
        page_tables: tuple[PageTable, ...] = (),
        state_slot: int = 0,
    ) -> "Chunk":
        """Return a chunk for a caller that has no scheduler, such as a start-up check.

        It has logits if it reaches the end of the sequence, which is the default.
        """
        length = len(sequence.tokens)
        if end is None:
            end = length
        return cls(
            sequence,
            start,
            token_ids=tuple(sequence.tokens[start:end]),
            page_tables=page_tables,
            num_logits=1 if end == length else 0,
            is_decode=start + 1 == length,
            state_slot=state_slot,
            images=sequence.images,
        )


def page_tables_on(pages: Iterable[int], num_groups: int = 1) -> tuple[PageTable, ...]:
    """Return page tables for a caller that has no scheduler, and so numbers pages by itself.

    Each of its pages stands for `num_groups` pages of the pool, so that no two groups overlap.
    """
    firsts = [page * num_groups for page in pages]
    tables = []
    for group in range(num_groups):
        tables.append(array("i", [first + group for first in firsts]))
    return tuple(tables)


@dataclass(frozen=True)
class ForwardBatch:
    """A batch is immutable. Each array is built once, when a backend first asks for it.

    The chunks' tokens lie end to end, and a "row" is an index into them.
    """

    chunks: tuple[Chunk, ...]
    # These embeddings, one row for each token, replace the lookup of the token ids.
    input_embeds: FloatArray | None = None
    return_hidden_states: bool = False

    @cached_property
    def first_rows(self) -> tuple[int, ...]:
        """Return the first row of each chunk, followed by the total number of rows."""
        return tuple(accumulate((chunk.size for chunk in self.chunks), initial=0))

    @property
    def num_tokens(self) -> int:
        return self.first_rows[-1]

    @property
    def is_decode_only(self) -> bool:
        return all(chunk.is_decode for chunk in self.chunks)

    @cached_property
    def token_ids(self) -> Int64Array:
        token_ids: list[int] = []
        for chunk in self.chunks:
            token_ids.extend(chunk.token_ids)
        return _read_only(np.array(token_ids, np.int64))

    @cached_property
    def positions(self) -> Int64Array:
        positions: list[int] = []
        for chunk in self.chunks:
            positions.extend(range(chunk.start, chunk.end))
        return _read_only(np.array(positions, np.int64))

    @cached_property
    def adapters(self) -> Int64Array:
        """Return the index of each row's LoRA adapter."""
        adapters: list[int] = []
        for chunk in self.chunks:
            adapters.extend([chunk.sequence.adapter] * chunk.size)
        return _read_only(np.array(adapters, np.int64))

    @cached_property
    def spans(self) -> tuple[PositionSpan, ...]:
        """Return each chunk's positions, with the lengths that RoPE's scaling may depend on."""
        spans = []
        for chunk in self.chunks:
            sequence = chunk.sequence
            length = len(sequence.tokens)
            positions = rope_positions(chunk.images, chunk.start, chunk.end)
            spans.append(
                PositionSpan(chunk.start, chunk.end, length, sequence.prompt_length, positions)
            )
        return tuple(spans)

    @cached_property
    def image_rows(self) -> ImageRows | None:
        parts = []
        for chunk, first_row in zip(self.chunks, self.first_rows, strict=False):
            for image in chunk.images:
                if part := rows_of_image(image, chunk.start, chunk.end, first_row):
                    parts.append(part)
        return ImageRows.join(parts) if parts else None

    @cached_property
    def last_visible_keys(self) -> Int32Array | None:
        """Return the last key of each row for full layers, and then for layers with a window.

        None means that attention is causal, so that this is each row's own position.
        """
        images = [image for chunk in self.chunks for image in chunk.images]
        if self.image_rows is None or not any(each.features.is_bidirectional for each in images):
            return None
        parts = [last_visible_keys(chunk.images, chunk.start, chunk.end) for chunk in self.chunks]
        return _read_only(np.concatenate(parts, 1).astype(np.int32))

    @cached_property
    def logits_rows(self) -> tuple[int, ...]:
        """Return the rows whose logits are needed."""
        rows: list[int] = []
        for chunk, end_row in zip(self.chunks, self.first_rows[1:], strict=True):
            rows.extend(range(end_row - chunk.num_logits, end_row))
        return tuple(rows)

    @cached_property
    def table_offsets(self) -> tuple[int, ...]:
        """Return where each chunk's table starts in a row of `page_tables`, and then its length."""
        return tuple(accumulate((pages_for(chunk.end) for chunk in self.chunks), initial=0))

    @cached_property
    def page_tables(self) -> Int32Array:
        """Return a row for each KV cache group, in which the chunks' tables lie end to end."""
        num_groups = len(self.chunks[0].page_tables)
        pages = array("i")
        for group in range(num_groups):
            for chunk in self.chunks:
                pages += chunk.page_tables[group][: pages_for(chunk.end)]
        return _read_only(np.frombuffer(pages, np.int32).reshape(num_groups, -1))

    @cached_property
    def slots(self) -> Int64Array:
        """Return, for each KV cache group, the slot that receives each row's key and value."""
        sizes = [chunk.size for chunk in self.chunks]
        table_offsets = np.repeat(self.table_offsets[:-1], sizes)
        pages = self.page_tables[:, table_offsets + self.positions // PAGE_SIZE].astype(np.int64)
        return _read_only(np.ascontiguousarray(pages * PAGE_SIZE + self.positions % PAGE_SIZE))


@dataclass(frozen=True)
class ForwardOutput:
    """This is the result of a forward. Its logits are valid only until the runner's next one."""

    logits: Logits  # These are the batch's `logits_rows`, in order.
    # A chunk that asked for prompt log-probabilities gets one for the token after each position.
    prompt_scores: Mapping[SequenceInfo, list[TokenScore] | TokenwellError] = field(
        default_factory=dict
    )
    # A runner that has lost part of a sequence's cache recomputes it, and says from where.
    resumed_from: Mapping[SequenceInfo, int] = field(default_factory=dict)
    hidden_states: FloatArray | None = None  # Each row has one, if the batch asked for them.


def _read_only(values: npt.NDArray[ScalarT]) -> npt.NDArray[ScalarT]:
    values.flags.writeable = False
    return values
