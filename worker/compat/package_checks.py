"""This module lets a constructor pass its check for an optional package that is not installed.

Old code often insists on flash-attn in `__init__`, although it has a plain path too. Such a check,
as in `assert is_flash_attn_available()`, is compiled inside a `with` block that swallows its error.
If the package turns out to be needed after all, the load error quotes the check's message.
"""

import ast
import contextlib
import logging
import re
from collections.abc import Iterator

from worker.compat.shims import Shims
from worker.errors import MissingPackageError, summarize_error

log = logging.getLogger(__name__)

# The rewritten code finds its `PackageCheckWaiver` among its builtins, under this name.
WAIVER_NAME = "__waiver__"

_AVAILABILITY_FUNCTION = re.compile(r"is_\w+_available")


class PackageCheckWaiver:
    """A waiver swallows the errors of package checks, and remembers the first one."""

    def __init__(self, shims: Shims) -> None:
        self._shims = shims
        self._first_waived_error: str | None = None

    @contextlib.contextmanager
    def waive(self) -> Iterator[None]:
        """Swallow the error of the package check in this block. The rewritten code calls this."""
        try:
            yield
        except Exception as error:
            if not self._shims.apply("demanded package"):
                raise
            if self._first_waived_error is None:
                self._first_waived_error = summarize_error(error)
                log.info(
                    "Ignoring the checkpoint's failed package check (%s)", self._first_waived_error
                )

    @contextlib.contextmanager
    def explain_missing_package(self) -> Iterator[None]:
        """Turn an error that comes of using the missing package into a `LoadError` that names it.

        A name that a failed import should have bound is either None or not defined at all.
        """
        try:
            yield
        except (NameError, TypeError, AttributeError) as error:
            used_unbound_name = isinstance(error, NameError) or "NoneType" in str(error)
            if self._first_waived_error and used_unbound_name:
                message = f"It does need a missing package ({self._first_waived_error})."
                raise MissingPackageError(message) from error
            raise


def waive_package_checks(tree: ast.Module) -> None:
    """Rewrite a module so that its constructors' checks for optional packages are waived."""
    wrapper = _CheckWrapper(_optionally_imported_names(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            wrapper.visit(node)
    ast.fix_missing_locations(tree)


def _optionally_imported_names(tree: ast.Module) -> set[str]:
    """Return the names that are bound anywhere in a `try` statement that imports something."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and any(map(_is_import, node.body)):
            names.update(_bound_names(node))
    return names


def _is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def _bound_names(tree: ast.AST) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id


class _CheckWrapper(ast.NodeTransformer):
    """This wraps each `assert` or `if ...: raise` that tests for a package in a waiver's block."""

    def __init__(self, optional_names: set[str]) -> None:
        self._optional_names = optional_names

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        return self._wrap_if_package_check(node)

    def visit_If(self, node: ast.If) -> ast.AST:
        only_raises = isinstance(node.body[0], ast.Raise) and not node.orelse
        if only_raises:
            return self._wrap_if_package_check(node)
        return self.generic_visit(node)

    def _wrap_if_package_check(self, node: ast.Assert | ast.If) -> ast.AST:
        if not self._tests_for_package(node.test):
            return node
        waive_method = ast.Attribute(ast.Name(WAIVER_NAME, ast.Load()), "waive", ast.Load())
        waive_call = ast.Call(waive_method, args=[], keywords=[])
        return ast.copy_location(ast.With([ast.withitem(waive_call)], body=[node]), node)

    def _tests_for_package(self, condition: ast.expr) -> bool:
        # A name that is called, or whose attribute is read, is being used rather than tested for.
        used_nodes: set[ast.expr] = set()
        for node in ast.walk(condition):
            if isinstance(node, ast.Attribute):
                used_nodes.add(node.value)
            elif isinstance(node, ast.Call):
                used_nodes.add(node.func)

        for node in ast.walk(condition):
            if not isinstance(node, ast.Name):
                continue
            if _AVAILABILITY_FUNCTION.fullmatch(node.id):
                return True
            if node.id in self._optional_names and node not in used_nodes:
                return True
        return False
