"""What a checkpoint's own code depends on that a short probe cannot show.

The start-up checks try chunked prefill and prefix caching on a few dozen plain tokens. Code that
looks at the length of the sequence, or at certain token ids, passes them and still gives another
result when a long prompt arrives in pieces.
"""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch

from worker.compat.operands import Threshold
from worker.errors import is_device_lost
from worker.loading.anatomy import find_embedding, has_custom_code
from worker.runners.dataflow.taint import USES_IDS, Dataflow, Observations, Source
from worker.runners.generic.model_calls import ModelCalls

log = logging.getLogger(__name__)

# Three, since the number of tokens that an expert gets may happen to differ between two.
_TEXT_LENGTHS = (4, 6, 9)


@dataclass(frozen=True)
class Dependence:
    threshold: int | None = None  # the longest sequence that the code treats like a short one
    id_use: str | None = None  # how its forward uses token ids, beyond looking them up


def find_dependence(
    calls: ModelCalls, prompt: Callable[[int], list[int]], context: int
) -> Dependence:
    """transformers' own models declare such things in their configs, so they are not examined."""
    if not has_custom_code(calls.model):
        return Dependence()
    try:
        forwards = {len(tokens): _observe(calls, tokens) for tokens in map(prompt, _TEXT_LENGTHS)}
    except Exception as error:
        if is_device_lost(error):
            raise
        log.debug("The forward cannot be analysed", exc_info=True)
        return Dependence()
    agreed: set[Threshold] = set.intersection(
        *(
            seen.in_python.thresholds(length, other.in_python, other_length)
            for (length, seen), (other_length, other) in itertools.pairwise(forwards.items())
        )
    )
    # `>=` acts at the threshold itself, so the last safe length is the one before.
    lengths = [found.length - 1 for found in agreed if max(forwards) < found.length < context - 1]
    uses = [note for seen in forwards.values() for note in seen.violations if USES_IDS in note]
    return Dependence(min(lengths, default=None), next(iter(uses), None))


def _observe(calls: ModelCalls, tokens: list[int]) -> Observations:
    dataflow = Dataflow(idealise=False)
    dataflow.vocabulary = len(find_embedding(calls.model).weight)
    ids = torch.tensor([tokens], device=calls.device)
    dataflow.mark(ids, Source.TOKEN_IDS)
    with dataflow.observing(log_operands=True) as seen:
        calls.model(input_ids=ids, return_dict=True)
    return seen
