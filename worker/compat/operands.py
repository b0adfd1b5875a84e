"""This module finds the sequence lengths at which a model's custom code changes its behavior.

Shapes and lengths are plain integers, so no tensor hook sees a test like `if seq_len > 1024`. The
custom code is therefore compiled with a call around each operand of a comparison, a division and
the like. Two forward passes of different lengths then show which operands follow the length, and
which constants they meet.
"""

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from torch import Tensor

T = TypeVar("T")

# An operand's role says which numbers to take from it. A "container" is the right side of `in`.
# An "integer" is an operand of `-`, `min` or `max`, which counts only if it is a whole number.
Role = Literal["number", "container", "integer"]

# The custom code finds `record_operand` among its builtins, under this name.
HOOK_NAME = "_tokenwell_operand"

_WATCHED_OPERATORS = (ast.Div, ast.FloorDiv, ast.Mod, ast.Sub, ast.RShift, ast.BitAnd)
_WATCHED_FUNCTIONS = ("min", "max", "range", "divmod", "log")
# A container on the right of `in` is ignored if it has more members than this.
_MAX_CONTAINER_SIZE = 8


@dataclass(frozen=True, order=True)
class Threshold:
    """A threshold is a length at which an operand that follows the length reaches a constant."""

    length: int
    site: str  # This is a file's name and a line number, as in "modeling_x.py:120".


class _Pairing(NamedTuple):
    """A pairing is an operand with a given value, and another operand of the same expression."""

    site: str
    constant_index: int
    constant: float
    other_index: int


class OperandLog:
    """An operand log records which numbers met each other in one forward pass."""

    def __init__(self) -> None:
        # Each pairing maps to the largest value that its other operand has had.
        self._largest: dict[_Pairing, float] = {}
        # A site and an expression's id map to the operands so far of its current evaluation.
        self._pending: dict[tuple[str, int], list[float]] = {}

    def add(self, site: str, operands: Sequence[float]) -> None:
        """Record the operands of one expression. Any of them may turn out to be the constant."""
        for constant_index, constant in enumerate(operands):
            for other_index, other in enumerate(operands):
                if constant_index != other_index:
                    pairing = _Pairing(site, constant_index, constant, other_index)
                    self._largest[pairing] = max(other, self._largest.get(pairing, other))

    def add_operand(
        self, site: str, expression_id: int, is_first: bool, numbers: list[float]
    ) -> None:
        """Record one more operand of an expression.

        Python evaluates operands one by one and may stop early, so each might be the last.
        """
        if is_first:
            self._pending[site, expression_id] = []
        operands = self._pending.setdefault((site, expression_id), [])
        operands.extend(numbers)
        self.add(site, operands)

    def thresholds(self, length: int, other: "OperandLog", other_length: int) -> set[Threshold]:
        """Return the thresholds that this log, of `length` tokens, and another one point to.

        Each operand that differs between the two is extrapolated linearly to its constant.
        """
        thresholds = set()
        for pairing in self._largest.keys() & other._largest.keys():
            value = self._largest[pairing]
            slope = (other._largest[pairing] - value) / (other_length - length)
            if not slope:
                continue
            crossing_length = length + (pairing.constant - value) / slope
            if math.isfinite(crossing_length):
                thresholds.add(Threshold(round(crossing_length), pairing.site))
        return thresholds


_active_log: ContextVar[OperandLog | None] = ContextVar("operand log", default=None)


@contextmanager
def logging_to(log: OperandLog | None) -> Iterator[None]:
    """Record the custom code's operands in `log` during this block. None records nothing."""
    token = _active_log.set(log)
    try:
        yield
    finally:
        _active_log.reset(token)


def record_operand(site: str, expression_id: int, is_first: bool, value: T, role: Role) -> T:
    """Add an operand to the active log, if there is one, and return the operand unchanged."""
    log = _active_log.get()
    if log is not None:
        log.add_operand(site, expression_id, is_first, _numbers_in(value, role))
    return value


def _numbers_in(operand: object, role: Role) -> list[float]:
    if role == "container":
        return _container_members(operand)
    number = _as_number(operand)
    if number is None:
        return []
    # A fraction in `max(alpha - 1, 1)` comes from a division or a logarithm, which already gives
    # the exact threshold. Extrapolating the fraction would only add a wrong one.
    if role == "integer" and not float(number).is_integer():
        return []
    return [number]


def _container_members(container: object) -> list[float]:
    if isinstance(container, range):
        return [container.start, container.stop]
    if not isinstance(container, list | set | tuple) or len(container) > _MAX_CONTAINER_SIZE:
        return []
    return [member for member in container if type(member) is int]


def _as_number(operand: object) -> float | None:
    if isinstance(operand, Tensor):
        # An integer scalar may be a length, as `position_ids.max() + 1` is.
        is_scalar = type(operand) is Tensor and operand.dim() == 0
        if is_scalar and not operand.is_floating_point() and not operand.is_meta:
            return float(operand.cpu().numpy())
        return None
    if isinstance(operand, int | float) and not isinstance(operand, bool):
        return operand
    return None


def instrument(tree: ast.Module, filename: str) -> None:
    """Rewrite a module so that the operands in its functions pass through `record_operand`."""
    for expression_id, node in enumerate(_nodes_inside_functions(tree)):
        line = getattr(node, "lineno", 0)
        _instrument_node(node, f"{filename}:{line}", expression_id)
    ast.fix_missing_locations(tree)


def _nodes_inside_functions(tree: ast.Module) -> list[ast.AST]:
    """Return each node that is part of a function or a lambda once, however they are nested."""
    nodes: list[ast.AST] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.Lambda):
            nodes.extend(ast.walk(node))
    return list(dict.fromkeys(nodes))


def _instrument_node(node: ast.AST, site: str, expression_id: int) -> None:
    def wrap(operand: ast.expr, role: Role, *, is_first: bool) -> ast.expr:
        arguments = [
            ast.Constant(site),
            ast.Constant(expression_id),
            ast.Constant(is_first),
            operand,
            ast.Constant(role),
        ]
        call = ast.Call(ast.Name(HOOK_NAME, ast.Load()), arguments, keywords=[])
        return ast.copy_location(call, operand)

    role: Role
    match node:
        case ast.Compare():
            node.left = wrap(node.left, "number", is_first=True)
            *middle, last = node.comparators
            role = "container" if isinstance(node.ops[-1], ast.In | ast.NotIn) else "number"
            node.comparators = [wrap(operand, "number", is_first=False) for operand in middle]
            node.comparators.append(wrap(last, role, is_first=False))
        case ast.BinOp() if isinstance(node.op, _WATCHED_OPERATORS):
            role = "integer" if isinstance(node.op, ast.Sub) else "number"
            node.left = wrap(node.left, role, is_first=True)
            node.right = wrap(node.right, role, is_first=False)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)):
            has_starred = any(isinstance(argument, ast.Starred) for argument in node.args)
            if name in _WATCHED_FUNCTIONS and not has_starred:
                role = "integer" if name in ("min", "max") else "number"
                for index, argument in enumerate(node.args):
                    node.args[index] = wrap(argument, role, is_first=index == 0)
