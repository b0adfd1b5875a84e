"""Guesses at a sequence's next tokens, each with its measured chance of being right.

A guess changes no token: each one is still drawn from the model's own logits, with its own random
number. A right guess only means that the logits after it are there already.
"""

from collections import deque
from typing import NamedTuple

from worker.sampling.constraint import Constraint

LONGEST = 16
_FORCED, _MODEL = 0, -1
# The chance of each kind of guess, before any is known. A match's kind is its length.
_MATCHES = {1: 0.1, 2: 0.25, 3: 0.4, 4: 0.5, 6: 0.65, 10: 0.8, 20: 0.9}
_FIRST_CHANCE = {_FORCED: 0.8, _MODEL: 0.6, **_MATCHES}
_LEARNING_RATE = 0.1
_DRIFT = 0.02
_HOPELESS = 0.05


class Guess(NamedTuple):
    token: int
    chance: float  # that it and all before it are right


class Drafter:
    """It goes on as the text did where its end last occurred, unless a grammar knows better.

    Guesses are scored whether or not they were run, so learning their chances costs nothing.
    """

    def __init__(self, tokens: list[int]) -> None:
        self._text = "".join(map(chr, tokens))  # because strings can be searched quickly
        self._chances = dict(_FIRST_CHANCE)
        self._open: deque[tuple[int, int]] = deque()  # guesses, with their kind

    def guess(self, constraint: Constraint | None) -> list[Guess]:
        forced = constraint.forced()[:LONGEST] if constraint else []
        self._open = deque((token, _FORCED) for token in forced)
        text = self._text + "".join(map(chr, forced))
        matched, following = _last_match(text)
        source = text[following : following + LONGEST] * (LONGEST if matched else 0)
        for ahead, letter in enumerate(source[: LONGEST - len(forced)]):
            kind = max(length for length in _MATCHES if length <= matched + ahead)
            self._open.append((ord(letter), kind))
        return self._with_chances()

    def model_chance(self) -> float:
        """It drifts back to its start, since a model's guesses are scored only if they are made."""
        self._chances[_MODEL] += _DRIFT * (_FIRST_CHANCE[_MODEL] - self._chances[_MODEL])
        return self._chances[_MODEL]

    def adopt(self, tokens: list[int]) -> list[Guess]:
        """A draft model's guesses, in place of its own."""
        self._open = deque((token, _MODEL) for token in tokens)
        return self._with_chances()

    def _with_chances(self) -> list[Guess]:
        guesses, chance = [], 1.0
        for token, kind in self._open:
            if (chance := chance * self._chances[kind]) < _HOPELESS:
                break
            guesses.append(Guess(token, chance))
        return guesses

    def note(self, token: int) -> None:
        self._text += chr(token)
        if self._open:
            guessed, kind = self._open.popleft()
            self._chances[kind] += _LEARNING_RATE * ((guessed == token) - self._chances[kind])
            if guessed != token:
                self._open.clear()


def _last_match(text: str) -> tuple[int, int]:
    """The length of the longest end of the text that occurred before, and what follows it there."""
    matched, following = 0, len(text) - 1
    for length in _MATCHES:
        at = text.rfind(text[-length:], 0, following)
        if at < 0:
            break
        matched, following = length, at + length
    return matched, following
