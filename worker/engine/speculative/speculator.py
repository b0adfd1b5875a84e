"""The speculator adds draft tokens to a step's decodes."""

import logging
from collections.abc import Callable
from typing import Protocol

from worker.engine.batch import ForwardOutput
from worker.engine.runner import Runner
from worker.engine.scheduled_chunk import ScheduledChunk, make_batch
from worker.engine.scheduler import Scheduler
from worker.engine.speculative.draft_model import DraftModel, LoadedDraftModel
from worker.engine.speculative.planner import DraftPlanner
from worker.engine.speculative.proposer import DraftToken
from worker.errors import GenerationError, is_device_lost, is_out_of_memory
from worker.sequence import Sequence

log = logging.getLogger(__name__)


class DraftingState(Protocol):
    """This is the part of a request's state that the speculator uses."""

    @property
    def max_draft_tokens(self) -> int: ...

    def model_acceptance_rate(self) -> float: ...

    def propose_from_model(self, tokens: list[int]) -> list[DraftToken]: ...


class Speculator:
    """The speculator gathers drafts from all their sources, and keeps those worth verifying."""

    def __init__(
        self, scheduler: Scheduler, planner: DraftPlanner, draft_model: LoadedDraftModel | None
    ) -> None:
        self._scheduler = scheduler
        self._planner = planner
        self._model = DraftModel(draft_model) if draft_model else None

    def add_drafts(
        self,
        decodes: list[ScheduledChunk],
        states: list[DraftingState],
        drafts: list[list[DraftToken]],
    ) -> list[ScheduledChunk]:
        """Return the decodes with their drafts. `drafts` has what each sequence proposed itself."""
        self._use_model(lambda model: self._replace_weak_drafts(model, decodes, states, drafts))
        lengths = self._planner.draft_lengths(decodes, drafts)
        chunks = []
        for decode, draft, length in zip(decodes, drafts, lengths, strict=True):
            if length == 0:
                chunks.append(decode)
                continue
            token_ids = [token.token_id for token in draft[:length]]
            chunks.append(self._scheduler.add_draft(decode, token_ids))
        return chunks

    def run_served_model(self, runner: Runner, chunks: list[ScheduledChunk]) -> ForwardOutput:
        """Run a step's forward, and pass its hidden states on to an MTP layer if there is one."""
        model = self._model
        batch = make_batch(chunks, model is not None and model.needs_hidden_states)
        output = runner.run(batch)
        if model is not None and output.hidden_states is not None:
            model.take_hidden_states(batch, output.hidden_states)
        return output

    def after_step(self, chunks: list[ScheduledChunk]) -> None:
        self._use_model(lambda model: model.catch_up(chunks))

    def forget(self, sequence: Sequence) -> None:
        self._use_model(lambda model: model.forget(sequence))

    def _replace_weak_drafts(
        self,
        model: DraftModel,
        decodes: list[ScheduledChunk],
        states: list[DraftingState],
        drafts: list[list[DraftToken]],
    ) -> None:
        """Run the draft model for the sequences where it beats prompt lookup, if that will pay."""
        acceptance_rates = {}
        for index, (state, draft) in enumerate(zip(states, drafts, strict=True)):
            rate = state.model_acceptance_rate()
            rate_to_beat = draft[0].probability if draft else 0.0
            if rate > rate_to_beat:
                acceptance_rates[index] = rate
        pass_seconds = model.pass_seconds(len(acceptance_rates))
        passes = self._planner.draft_model_passes(decodes, acceptance_rates, pass_seconds)
        if passes == 0:
            return

        counts = {}
        for index in acceptance_rates:
            sequence = decodes[index].sequence
            count = min(passes, states[index].max_draft_tokens)
            if model.can_propose(sequence, count):
                counts[sequence] = self._scheduler.cache.allocate_draft(sequence, count)
        proposals = model.propose(counts)
        for index, decode in enumerate(decodes):
            if tokens := proposals.get(decode.sequence):
                drafts[index] = states[index].propose_from_model(tokens)

    def _use_model(self, action: Callable[[DraftModel], None]) -> None:
        """Call the draft model, if there is one. Its errors fail no request."""
        if self._model is None:
            return
        try:
            action(self._model)
        except Exception as error:
            if is_device_lost(error):
                raise
            if not is_out_of_memory(error) and not isinstance(error, GenerationError):
                log.exception("The draft model failed, and is no longer used")
                self._model = None
