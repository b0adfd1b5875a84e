"""A `Toolset` tells the reply parser which tools one request has."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from worker.tool_calls.schemas import Schema

ArgumentsCheck = Callable[[Schema], bool]


@dataclass(frozen=True)
class Toolset:
    """These are the functions that a reply may call, and those that it may not."""

    functions: Mapping[str, Schema]  # Each callable function's name maps to its parameters.
    # A grammar enforces a strict function's schema only in the model's native format. A call in
    # any other format must pass the function's check here.
    strict_checks: Mapping[str, ArgumentsCheck]
    withheld: Container[str]  # The model sees these tools, but `tool_choice` rules them out.

    def accepts(self, name: str, *, unmistakable: bool) -> bool:
        """Return True if text that looks like a call of this name is a call, and not content.

        An `unmistakable` call may name a tool that does not exist. The client can then tell the
        model so, whereas raw markup as content would end an agent's run.
        """
        if name in self.functions:
            return True
        return unmistakable and bool(self.functions) and name not in self.withheld
