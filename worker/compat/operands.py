"""Finding the lengths at which a model's code changes course.

Shapes and lengths are plain integers, so no tensor hook sees `if seq_len > 1024`. A checkpoint's
code is therefore compiled with a call around each operand of a comparison, a division and the
like. Two forwards of different lengths then show which operands follow the length, and which
constants they meet.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, TypeVar

from torch import Tensor

T = TypeVar("T")
# A container follows `in`. Operands of `-`, `min` and `max` count only if they are integers.
Role = Literal["number", "container", "integer"]

HOOK = "_tokenwell_operand"  # the name of `note` among the builtins of a checkpoint's code

_OPERATORS = (ast.Div, ast.FloorDiv, ast.Mod, ast.Sub, ast.RShift, ast.BitAnd)
_FUNCTIONS = ("min", "max", "range", "divmod", "log")
_MOST_MEMBERS = 8  # of a container on the right of `in`


@dataclass(frozen=True, order=True)
class Threshold:
    """At `length` tokens, an operand that follows the length reaches a constant."""

    length: int
    site: str  # a file's name and a line


class OperandLog:
    """The numbers that met each other in one forward."""

    def __init__(self) -> None:
        # For a site, and one operand's index and value: the largest value of another operand.
        self._largest: dict[tuple[str, int, float, int], float] = {}
        self._pending: dict[tuple[str, int], list[float]] = {}

    def add(self, site: str, operands: Sequence[float]) -> None:
        for index, constant in enumerate(operands):
            for other_index, other in enumerate(operands):
                if index != other_index:
                    key = (site, index, constant, other_index)
                    self._largest[key] = max(other, self._largest.get(key, other))

    def add_operand(self, site: str, expression: int, is_first: bool, numbers: list[float]) -> None:
        """Python evaluates an expression's operands one by one, and may stop early."""
        if is_first:
            self._pending[site, expression] = []
        operands = self._pending.setdefault((site, expression), [])
        operands += numbers
        self.add(site, operands)

    def thresholds(self, length: int, other: "OperandLog", other_length: int) -> set[Threshold]:
        """Extrapolate each operand that differs between this forward and another."""
        found = set()
        for key in self._largest.keys() & other._largest.keys():
            site, _, constant, _ = key
            slope = (other._largest[key] - self._largest[key]) / (other_length - length)
            if slope:
                crossing = length + (constant - self._largest[key]) / slope
                if math.isfinite(crossing):
                    found.add(Threshold(round(crossing), site))
        return found


_log: ContextVar[OperandLog | None] = ContextVar("operand log", default=None)


@contextmanager
def logging_to(log: OperandLog | None) -> Iterator[None]:
    token = _log.set(log)
    try:
        yield
    finally:
        _log.reset(token)


def note(site: str, expression: int, is_first: bool, value: T, role: Role) -> T:
    if (log := _log.get()) is not None:
        numbers = _members(value) if role == "container" else _numbers(value)
        if role == "integer":
            # A fraction in `max(alpha - 1, 1)` comes of a division or a logarithm, which has the
            # exact threshold. Extrapolating it would only give a wrong one.
            numbers = [number for number in numbers if float(number).is_integer()]
        log.add_operand(site, expression, is_first, numbers)
    return value


def instrument(tree: ast.Module, filename: str) -> None:
    """Wrap the operands within the tree's functions in calls of `note`."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]
    nodes = dict.fromkeys(node for function in functions for node in ast.walk(function))
    for expression, node in enumerate(nodes):
        site = f"{filename}:{getattr(node, 'lineno', 0)}"
        match node:
            case ast.Compare():
                operands = _noted([node.left, *node.comparators], site, expression, "number")
                if isinstance(node.ops[-1], ast.In | ast.NotIn):
                    operands[-1].args[-1] = ast.Constant("container")
                node.left = operands[0]
                node.comparators = [*operands[1:]]
            case ast.BinOp() if isinstance(node.op, _OPERATORS):
                role: Role = "integer" if isinstance(node.op, ast.Sub) else "number"
                node.left, node.right = _noted([node.left, node.right], site, expression, role)
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in _FUNCTIONS:
                if not any(isinstance(argument, ast.Starred) for argument in node.args):
                    role = "integer" if name in ("min", "max") else "number"
                    node.args = [*_noted(node.args, site, expression, role)]
    ast.fix_missing_locations(tree)


def _noted(operands: list[ast.expr], site: str, expression: int, role: Role) -> list[ast.Call]:
    calls = []
    for index, operand in enumerate(operands):
        labels = [ast.Constant(site), ast.Constant(expression), ast.Constant(index == 0)]
        call = ast.Call(ast.Name(HOOK, ast.Load()), [*labels, operand, ast.Constant(role)], [])
        calls.append(ast.copy_location(call, operand))
    return calls


def _members(container: object) -> list[float]:
    if isinstance(container, range):
        return [container.start, container.stop]
    if not isinstance(container, list | set | tuple) or len(container) > _MOST_MEMBERS:
        return []
    return [member for member in container if type(member) is int]


def _numbers(value: object) -> list[float]:
    if isinstance(value, Tensor):
        # An integer scalar may be a length, as `position_ids.max() + 1` is.
        is_length = type(value) is Tensor and value.dim() == 0 and not value.is_floating_point()
        return [float(value.cpu().numpy())] if is_length and not value.is_meta else []
    if isinstance(value, int | float) and not isinstance(value, bool):
        return [value]
    return []
