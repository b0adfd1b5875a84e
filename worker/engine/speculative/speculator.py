"""Giving a step's decodes their drafts."""

import logging
from collections.abc import Callable

from worker.engine.batch import Chunk
from worker.engine.request_state import RequestState
from worker.engine.scheduler import Scheduler
from worker.engine.sequence import Sequence
from worker.engine.speculative.draft_model import DraftModel, LoadedDraftModel
from worker.engine.speculative.prompt_lookup import Guess
from worker.engine.step_planner import Pacer
from worker.errors import GenerationError, is_device_lost, is_out_of_memory

log = logging.getLogger(__name__)


class Speculator:
    def __init__(self, scheduler: Scheduler, pacer: Pacer, small: LoadedDraftModel | None) -> None:
        self._scheduler, self._pacer = scheduler, pacer
        self._model = DraftModel(small) if small else None

    def with_drafts(
        self, decodes: list[Chunk], outputs: list[RequestState], guesses: list[list[Guess]]
    ) -> list[Chunk]:
        self._with_model(lambda model: self._improve(model, decodes, outputs, guesses))
        lengths = self._pacer.draft_lengths(decodes, guesses)
        return [
            self._scheduler.with_draft(chunk, [guess.token for guess in own[:n]]) if n else chunk
            for chunk, own, n in zip(decodes, guesses, lengths, strict=True)
        ]

    def follow(self, chunks: list[Chunk]) -> None:
        self._with_model(lambda model: model.follow(chunks))

    def forget(self, sequence: Sequence) -> None:
        self._with_model(lambda model: model.forget(sequence))

    def _improve(
        self,
        model: DraftModel,
        decodes: list[Chunk],
        outputs: list[RequestState],
        guesses: list[list[Guess]],
    ) -> None:
        """Ask the model where its guesses are likelier than those at hand, if that will pay."""
        chances = {
            index: chance
            for index, (output, own) in enumerate(zip(outputs, guesses, strict=True))
            if (chance := output.model_chance()) > (own[0].chance if own else 0)
        }
        passes = self._pacer.passes(decodes, chances, model.pass_seconds(len(chances)))
        counts = {}
        for index in chances if passes else ():
            chunk, count = decodes[index], min(passes, outputs[index].room)
            if model.can_guess(chunk.sequence, count):
                counts[chunk.sequence] = len(self._scheduler.with_draft(chunk, [0] * count).draft)
        proposed = model.guess(counts)
        for index, output in enumerate(outputs):
            if tokens := proposed.get(output.sequence):
                guesses[index] = output.guesses(tokens)

    def _with_model(self, work: Callable[[DraftModel], None]) -> None:
        """Its faults are no request's."""
        try:
            if self._model:
                work(self._model)
        except Exception as error:
            if is_device_lost(error):
                raise
            if not is_out_of_memory(error) and not isinstance(error, GenerationError):
                log.exception("The draft model failed, and is no longer used")
                self._model = None
