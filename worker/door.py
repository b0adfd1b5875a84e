"""All that a server may ask of a worker. It is not part of the library's interface."""

import copy
from typing import TYPE_CHECKING

from streaming import TokenStreamer
from worker.engine.loop import Engine
from worker.engine.observer import Life, Load, Observer, Outcome
from worker.errors import UnavailableError, UnknownModelError
from worker.intake.prepared import Prepared, Terms
from worker.intake.request import Order, Prompt

if TYPE_CHECKING:  # it imports transformers, which takes seconds
    from worker.intake.jobs import Intake

__all__ = ["Door", "Life", "Load", "Observer", "Outcome", "Prepared", "Terms"]


class Door:
    """For any thread. What takes text or ids can be slow, and must stay off an event loop."""

    def __init__(self, intakes: dict[str, "Intake"], engine: Engine) -> None:
        self._intakes, self._engine = dict(intakes), engine
        self._names = list(intakes)
        self.adapter: str | None = None

    def to(self, model: str | None) -> "Door":
        """To an adapter. Where there are none, any name is the model's."""
        if model in (None, self._names[0]) or len(self._names) == 1:
            return self
        if model not in self._names:
            raise UnknownModelError(self._names)
        door = copy.copy(self)
        door.adapter = model
        return door

    def prepare(self, order: Order, terms: Terms) -> Prepared:
        return self._intake.prepare(order, terms)

    def submit(self, prepared: Prepared) -> list[TokenStreamer]:
        return self._engine.submit(prepared.jobs)

    def tokenize(self, prompt: Prompt, add_special_tokens: bool = True) -> list[int]:
        """The ids that generation would use, whether or not they fit the context."""
        return self._intake.encode(prompt, add_special_tokens)

    def detokenize(self, ids: list[int], field: str) -> str:
        self._intake.codec.require_known(ids, field)
        return self._intake.codec.decode(ids, keep_special=True)

    def token_offsets(self, text: str, ids: list[int]) -> list[int]:
        return self._intake.codec.offsets(text, ids)

    def token_bytes(self, token: int) -> bytes:
        return self._intake.codec.token_bytes(token)

    def tokenizer_info(self) -> dict[str, str | None]:
        names = ("eos_token", "bos_token", "pad_token")
        tokens = {name: getattr(self._intake.codec.tokenizer, name, None) for name in names}
        return {**tokens, "chat_template": self._intake.chat.template()}

    def observe(self, observer: Observer) -> None:
        self._engine.observer = observer

    def load(self) -> Load:
        return self._engine.load()

    def stop(self, reason: str) -> None:
        """End every stream with an error, and take no more work."""
        self._engine.stop(reason)

    def close(self, reason: str) -> None:
        self.stop(reason)
        self._intakes.clear()  # a chat format may hold the model

    @property
    def _intake(self) -> "Intake":
        if (intake := self._intakes.get(self.adapter or self._names[0])) is None:
            raise UnavailableError(self.load().failure)
        return intake
