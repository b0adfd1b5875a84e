"""The plain path of code that was published set up for flash-attn or another package of kernels."""

import ast
import contextlib
import importlib.util
import logging
import re
from collections.abc import Iterator
from typing import Any

import torch

from worker.compat.shims import Shims
from worker.errors import LoadError, summary

log = logging.getLogger(__name__)

WAIVER = "__waiver__"  # the name by which rewritten code finds its Waiver

_SWITCH = re.compile(r"(?!.*(disable|no_|without)).*flash")
_CHOICE = re.compile(r"att(n|ention)_(impl|type|backend)")
_KERNELS = re.compile(r"flash|triton")
_PROBE = re.compile(r"is_\w+_available")


def choose_plain_attention(config: Any, source: str, shims: Shims) -> None:
    """Turn off a config's switches for flash-attn, unless it can run here."""
    if torch.cuda.is_available() and importlib.util.find_spec("flash_attn"):
        return
    plain = next((n for n in ("eager", "torch") if re.search(f"[\"']{n}[\"']", source)), "eager")
    tables = [vars(config), *(value for value in vars(config).values() if isinstance(value, dict))]
    for table in tables:
        for key, value in table.items():
            switched = value is True and _SWITCH.match(str(key))
            chosen = isinstance(value, str) and _CHOICE.search(str(key)) and _KERNELS.match(value)
            if (switched or chosen) and shims.apply("flash switch"):
                table[key] = plain if chosen else False


def mark_demands(tree: ast.Module) -> None:
    """Put each check by which a constructor demands an optional package under the waiver."""
    optional = {
        name
        for node in ast.walk(tree)
        if isinstance(node, ast.Try) and any(map(_is_import, node.body))
        for name in _names_bound(node)
    }
    for function in ast.walk(tree):
        if isinstance(function, ast.FunctionDef) and function.name == "__init__":
            _Marker(optional).visit(function)
    ast.fix_missing_locations(tree)


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _names_bound(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


class _Marker(ast.NodeTransformer):
    def __init__(self, optional: set[str]) -> None:
        self._optional = optional

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return self._marked(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        only_raises = isinstance(node.body[0], ast.Raise) and not node.orelse
        return self._marked(node) if only_raises else self.generic_visit(node)

    def _marked(self, node: ast.Assert | ast.If) -> ast.AST:
        # A package's name that is called or looked into is in use, not being asked after.
        used = {n.value for n in ast.walk(node.test) if isinstance(n, ast.Attribute)}
        used |= {n.func for n in ast.walk(node.test) if isinstance(n, ast.Call)}
        if not any(
            _PROBE.fullmatch(n.id) or (n.id in self._optional and n not in used)
            for n in ast.walk(node.test)
            if isinstance(n, ast.Name)
        ):
            return node
        waiver = ast.Call(ast.Attribute(ast.Name(WAIVER, ast.Load()), "waive", ast.Load()), [], [])
        return ast.copy_location(ast.With([ast.withitem(waiver)], [node]), node)


class Waiver:
    """Lets a constructor go on without a package, and names it if it is needed after all."""

    def __init__(self, shims: Shims) -> None:
        self._shims = shims
        self._demand: str | None = None

    @contextlib.contextmanager
    def waive(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._shims.apply("demanded package"):
                raise
            if self._demand is None:
                self._demand = summary(error)
                log.info("Going on without what the code demands (%s)", self._demand)

    @contextlib.contextmanager
    def explaining(self) -> Iterator[None]:
        """What a failed import would have bound is None, or not there at all."""
        try:
            yield
        except (NameError, TypeError, AttributeError) as error:
            if self._demand and (isinstance(error, NameError) or "NoneType" in str(error)):
                raise LoadError(f"It does need a missing package ({self._demand}).") from error
            raise
