"""The tools of one request, as its reply parser needs to know them."""

from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass

from worker.tool_calls.schemas import Schema


@dataclass(frozen=True)
class Toolset:
    functions: Mapping[str, Schema]  # those that may be called, with their parameters
    # A strict function's arguments are held to its schema only in the model's own form. In any
    # other form they must pass this check.
    strict: Mapping[str, Callable[[Schema], bool]]
    withheld: Container[str]  # shown to the model, but ruled out by `tool_choice`

    def accepts(self, name: str, unmistakable: bool) -> bool:
        """True if text in the form of a call to this name is a call, rather than content.

        An `unmistakable` call may name a tool that does not exist. The client can then tell the
        model so, whereas raw markup as content would end an agent's run.
        """
        if name in self.functions:
            return True
        return unmistakable and bool(self.functions) and name not in self.withheld
