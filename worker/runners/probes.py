"""The start-up checks run these short prompts through a runner."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from worker.engine.batch import Chunk, ForwardBatch, page_tables_on
from worker.engine.runner import Runner
from worker.kv_cache.page_pool import pages_for
from worker.kv_cache.spec import KVCacheLayout
from worker.sequence import PageTable, SequenceInfo

_TEXT = (
    "The old well behind the farm has never run dry, not even in the hottest summer that anyone "
    "in the village can remember. Children drop stones into it and count the seconds."
)
_TEXT_REPEATS = 40
_LONGEST_PROMPT = 20  # This does not count the special tokens.
PROBE_PAGES = 8  # The probes need this many pages in each KV cache group.
PROBE_STATE_SLOTS = 2
DECODE_STEPS = 4


def pages_to_allocate(num_pages: int, layout: KVCacheLayout, probes_later: bool = False) -> int:
    """Return the pages that a backend needs. However small the cache is, the probes must fit.

    With `probes_later`, they get pages of their own, from `first_spare_page` on.
    """
    if probes_later:
        return (first_spare_page(num_pages, layout) + PROBE_PAGES) * len(layout.groups)
    return max(num_pages, PROBE_PAGES * len(layout.groups))


def first_spare_page(num_pages: int, layout: KVCacheLayout) -> int:
    """Return the first page beyond a cache, as `page_tables_on` numbers them."""
    return math.ceil(num_pages / len(layout.groups))


class ProbePrompts:
    """There are two prompts of different lengths, each with a few tokens to follow it."""

    def __init__(
        self, encode: Callable[[str, bool], list[int]], vocab_size: int, max_length: int
    ) -> None:
        self.vocab_size = vocab_size
        self.adapter = 0
        # Once requests are being served, the probes must keep to pages and states beyond theirs.
        self.first_page = 0
        self.first_state_slot = 0
        # Some models fail without the special tokens that their tokenizer puts around a text.
        with_special_tokens = encode(_TEXT, True)
        plain = encode(_TEXT, False)
        start = _find(plain, with_special_tokens)
        self._prefix = with_special_tokens[:start]
        self._suffix = with_special_tokens[start + len(plain) :]
        self.num_special_tokens = len(self._prefix) + len(self._suffix)
        # A tokenizer may know more tokens than the model does.
        self.text = [token % vocab_size for token in plain] * _TEXT_REPEATS

        long_size = max(
            4, min(_LONGEST_PROMPT, max_length - DECODE_STEPS - self.num_special_tokens)
        )
        sizes = (long_size, max(1, long_size // 4))
        self.prompts = [self.prompt(size) for size in sizes]
        self._continuations = [self.text[size : size + DECODE_STEPS] for size in sizes]

    @property
    def whole_sequences(self) -> list[list[int]]:
        """Return each prompt together with the tokens that follow it."""
        pairs = zip(self.prompts, self._continuations, strict=True)
        return [prompt + continuation for prompt, continuation in pairs]

    def prompt(self, size: int) -> list[int]:
        """Return this many tokens of text, within the tokenizer's special tokens."""
        return self._prefix + self.text[:size] + self._suffix

    def run(
        self, runner: Runner, batched: bool = False, chunked: bool = False, num_cached: int = 0
    ) -> Tensor:
        """Return the logits at the end of the first prompt and at each token that follows it.

        With `batched`, the second prompt runs beside it, and its logits come after. With `chunked`,
        the first prompt is prefilled in two halves. With `num_cached`, the runner must find that
        many of its tokens in its own prefix cache.
        """
        prompts = self.prompts if batched else self.prompts[:1]
        sequences = [SequenceInfo(list(prompt), adapter=self.adapter) for prompt in prompts]
        tables = self._page_tables(runner)
        starts = [num_cached, 0]
        if chunked:
            starts[0] = len(prompts[0]) // 2
            runner.run(
                ForwardBatch(
                    (Chunk.of(sequences[0], 0, starts[0], tables[0], self.first_state_slot),)
                )
            )

        steps = []
        for step in range(DECODE_STEPS + 1):
            chunks = []
            for index, sequence in enumerate(sequences):
                if step > 0:
                    starts[index] = len(sequence.tokens)
                    sequence.tokens.append(self._continuations[index][step - 1])
                chunks.append(
                    Chunk.of(
                        sequence,
                        starts[index],
                        page_tables=tables[index],
                        state_slot=self.first_state_slot + index,
                    )
                )
            output = runner.run(ForwardBatch(tuple(chunks)))
            if num_cached and step == 0 and output.resumed_from.get(sequences[0]) != num_cached:
                raise ValueError("the prefix was not kept")
            steps.append(output.logits.numpy())
        return torch.from_numpy(np.stack(steps, 1)).flatten(0, 1)

    def _page_tables(self, runner: Runner) -> list[tuple[PageTable, ...]]:
        """Give each prompt pages of its own."""
        layout = runner.traits.cache_layout
        num_groups = len(layout.groups) if layout else 0
        tables = []
        first_page = self.first_page
        for tokens in self.whole_sequences:
            end_page = first_page + pages_for(len(tokens))
            tables.append(page_tables_on(range(first_page, end_page), num_groups))
            first_page = end_page
        return tables


def _find(part: list[int], whole: list[int]) -> int:
    """Return where one list occurs in another, or 0 if it does not."""
    for start in range(len(whole)):
        if whole[start : start + len(part)] == part:
            return start
    return 0
