"""The config is a source of candidates for the readers. Verification never relies on it."""

import copy
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from worker.loading.introspection import layer_configs


class ConfigValues:
    """This class searches a copy of a model's text config, without knowing its field names."""

    def __init__(self, config: PreTrainedConfig) -> None:
        full_config = copy.deepcopy(config)
        self.text_config = full_config.get_text_config()
        # A model that also takes images or sound has a config of its own for the text.
        self.is_multimodal = self.text_config is not full_config
        self._fields = dict(vars(self.text_config))
        self._named_numbers: list[tuple[str, float]] = []
        fields = list(_flatten(self._fields))
        for layer_config in layer_configs(self.text_config):
            fields += _flatten(vars(layer_config))
        for name, value in fields:
            if (type(value) is int or type(value) is float) and 0 < value < math.inf:
                self._named_numbers.append((name, value))

    def numbers(self, pattern: str = "") -> list[float]:
        """Return the distinct positive numbers, at any depth, whose dotted name matches a regex."""
        matches = [value for name, value in self._named_numbers if re.search(pattern, name)]
        return list(dict.fromkeys(matches))

    def dicts(self) -> list[dict[str, Any]]:
        """Return the config's fields that are dicts, and then the dicts directly within those."""
        outer = _dicts_in(self._fields)
        inner = []
        for fields in outer:
            inner += _dicts_in(fields)
        return outer + inner

    def snap(self, measured: float, *likely: float, tolerance: float = 1e-4) -> float:
        """Return the exact number that a measurement stands for, or else the measurement itself.

        The candidates are `likely`, the config's numbers, their inverses and their inverse roots.
        """
        numbers = self.numbers()
        inverses = [1 / number for number in numbers]
        inverse_roots = [number**-0.5 for number in numbers]
        candidates: list[float] = [*likely, *numbers, *inverses, *inverse_roots]
        for candidate in candidates:
            if abs(measured - candidate) <= tolerance * abs(candidate):
                return candidate
        return measured


def _dicts_in(fields: Mapping[str, object]) -> list[dict[str, Any]]:
    return [value for value in fields.values() if isinstance(value, dict)]


def _flatten(fields: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yield each value at any depth with its dotted name. A list's items share the list's name."""
    for key, value in fields.items():
        name = f"{prefix}{key}"
        items = value if isinstance(value, list | tuple) else [value]
        for item in items:
            if isinstance(item, PreTrainedConfig):
                yield from _flatten(_specific_fields(item), f"{name}.")
            elif isinstance(item, dict):
                yield from _flatten(item, f"{name}.")
            else:
                yield name, item


def _specific_fields(config: PreTrainedConfig) -> dict[str, object]:
    """Return the fields of a nested config, without those that every config has."""
    common_fields = vars(PreTrainedConfig())
    return {key: value for key, value in vars(config).items() if key not in common_fields}
