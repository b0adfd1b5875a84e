"""The MLP reader finds the activation and the gate between an MLP's up and down projections."""

import itertools
import math
from collections.abc import Iterator
from functools import partial

import torch

from worker.model import reference
from worker.model.dataflow.findings import Constants
from worker.model.spec import MLP, ClampedSwiglu
from worker.model.tracing.fitting import TOLERANCE, best_candidate, relative_error, same_values
from worker.model.tracing.trace import LinearCall


class MLPReader:
    """This reader takes an MLP's linear calls, of which the last is the down projection."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants

    def read(self, calls: list[LinearCall]) -> MLP:
        """Return the MLP that made the calls, or decline the model."""
        subject = f"the input of {calls[-1].projection.name}"
        return best_candidate(self._candidates(calls), partial(_error, calls), subject)

    def explains(self, calls: list[LinearCall]) -> bool:
        """Return True if the calls are those of one MLP, and nothing else."""
        return any(_error(calls, mlp) < TOLERANCE for mlp in self._candidates(calls))

    def _candidates(self, calls: list[LinearCall]) -> Iterator[MLP]:
        *up_calls, down_call = calls
        if len(up_calls) not in (1, 2) or not same_values(up_calls[0].input, up_calls[-1].input):
            return
        up = tuple(call.projection for call in up_calls)
        down = down_call.projection
        up_size = sum(projection.out_features for projection in up)
        if up_size == down.in_features:
            for activation in reference.ACTIVATIONS:
                yield MLP(up, down, activation, gate_half=None)
        if up_size != 2 * down.in_features:
            return
        for activation, gate_half in itertools.product(reference.ACTIVATIONS, (0, 1)):
            yield MLP(up, down, activation, gate_half)
        # A limit does not show on small values, so only verification can confirm it.
        limit = min(self._constants.clip_limits, default=math.inf)
        for alpha, interleaved in itertools.product(self._constants.multipliers, (True, False)):
            yield MLP(up, down, "silu", 0, interleaved, ClampedSwiglu(alpha, limit))


def _error(calls: list[LinearCall], candidate: MLP) -> float:
    *up_calls, down_call = calls
    projected = torch.cat([call.output for call in up_calls], 1)
    return relative_error(down_call.input, reference.activate(candidate, [projected]))
