"""The config, as a source of candidates for the parts. No part of the proof rests on it."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from transformers import PreTrainedConfig


class ConfigValues:
    def __init__(self, config: Any) -> None:
        """`whole` is a copy of the config, and `config` is the part of it that describes text."""
        self.whole = copy.deepcopy(config)
        self.config = self.whole.get_text_config()
        self._values = dict(vars(self.config))
        self._numbers = [
            (name, value)
            for name, value in _leaves(self._values)
            if type(value) in (int, float) and 0 < value < math.inf
        ]

    def numbers(self, pattern: str = "") -> list[float]:
        """Return the positive numbers whose name has the pattern, at any depth."""
        named = (value for name, value in self._numbers if re.search(pattern, name))
        return list(dict.fromkeys(named))

    def tables(self) -> list[dict[str, Any]]:
        outer = [value for value in self._values.values() if isinstance(value, dict)]
        return outer + [
            value for table in outer for value in table.values() if isinstance(value, dict)
        ]

    def snap(self, measured: float, *likely: float, within: float = 1e-4) -> float:
        """The number that a measurement stands for, if the config or `likely` has it."""
        numbers = self.numbers()
        for value in (*likely, *numbers, *(1 / n for n in numbers), *(n**-0.5 for n in numbers)):
            if abs(measured - value) <= within * abs(value):
                return value
        return measured


def _leaves(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        for item in value if isinstance(value, list | tuple) else [value]:
            table = item
            if isinstance(item, PreTrainedConfig):
                table = {k: v for k, v in vars(item).items() if k not in vars(PreTrainedConfig())}
            if isinstance(table, dict):
                yield from _leaves(table, f"{prefix}{key}.")
            else:
                yield f"{prefix}{key}", item
