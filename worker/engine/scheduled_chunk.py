"""The scheduler describes a step as a list of scheduled chunks."""

from dataclasses import dataclass

from worker.engine.batch import Chunk, ForwardBatch
from worker.sequence import Sequence


@dataclass(frozen=True, slots=True)
class ScheduledChunk:
    """A scheduled chunk is the positions [start, end) of a sequence that a step will compute.

    The final `len(draft)` positions hold draft tokens.
    """

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def num_logits(self) -> int:
        """Return how many positions need logits: the sequence's last token, and each draft token.

        A prefill chunk that stops short of the prompt's end needs none.
        """
        return max(0, self.end + 1 - len(self.sequence.tokens))

    @property
    def is_decode(self) -> bool:
        """Return True if the chunk starts at the sequence's last token."""
        return self.start + 1 == len(self.sequence.tokens)

    def for_runner(self) -> Chunk:
        """Copy what a runner needs out of the scheduler's state."""
        sequence = self.sequence
        known_tokens = sequence.tokens[self.start : self.end - len(self.draft)]
        return Chunk(
            sequence.info,
            self.start,
            token_ids=(*known_tokens, *self.draft),
            page_tables=tuple(table[:] for table in sequence.page_tables),
            num_logits=self.num_logits,
            is_decode=self.is_decode,
            prompt_logprobs=sequence.prompt_logprobs,
            is_awaited=sequence.is_awaited,
            state_slot=sequence.state_slot or 0,
            token_params=sequence.token_params,
            images=sequence.info.images,
        )


def make_batch(chunks: list[ScheduledChunk], return_hidden_states: bool = False) -> ForwardBatch:
    runner_chunks = tuple(chunk.for_runner() for chunk in chunks)
    return ForwardBatch(runner_chunks, return_hidden_states=return_hidden_states)
