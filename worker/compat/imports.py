"""This module imports a checkpoint's custom code, and gives that code its own `import` statement.

transformers' loader copies the files to `transformers_modules`, and refuses them if a static scan
finds any missing package. Here they run in place, as a package that nothing else refers to. Their
builtins have a replacement for `__import__`, which is how they get their own view of transformers.
"""

import ast
import builtins
import importlib.util
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, Self

import transformers

from worker.compat import caches, changed, operands, package_checks, removed
from worker.compat.shims import Shims
from worker.errors import MissingPackageError

# Each folder of custom code becomes a package whose name is this prefix and a random suffix.
PACKAGE_PREFIX = "checkpoint_code_"


class CustomCode:
    """This class holds the Python files of one folder, and imports them on demand.

    `source` is the text of all the files together. Shims search it for their symptoms.
    """

    def __init__(self, folder: Path, shims: Shims) -> None:
        self._folder = folder
        self._shims = shims
        self.source = "\n".join(path.read_text("utf-8", "replace") for path in folder.glob("*.py"))
        self.waiver = package_checks.PackageCheckWaiver(shims)
        self._needs_legacy_cache = caches.uses_removed_cache_api(self.source)
        self._builtins = {
            **vars(builtins),
            "__import__": self._import,
            package_checks.WAIVER_NAME: self.waiver,
            operands.HOOK_NAME: operands.record_operand,
        }
        # Each file's path maps to the ranges of its lines that a `try` with an `except` guards.
        self._guarded_lines: dict[str, list[range]] = {}
        # This counts the modules whose top level is being executed.
        self._import_depth = 0

        self._package_name = f"{PACKAGE_PREFIX}{uuid.uuid4().hex[:8]}"
        package = ModuleType(self._package_name)
        package.__path__ = []
        sys.modules[self._package_name] = package

    def find_class(self, reference: str) -> Any:
        """Import and return the class that an `auto_map` entry like `modeling_x.XModel` names."""
        module_name, _, class_name = reference.rpartition(".")
        return getattr(self._load_module(module_name), class_name)

    def defines(self, value: object) -> bool:
        """Return True if a class or function was written in these files."""
        module_name = str(getattr(value, "__module__", ""))
        return module_name.partition(".")[0] == self._package_name

    def owns_globals(self, namespace: Mapping[str, object]) -> bool:
        """Return True if the namespace is the globals of one of these files."""
        return namespace.get("__builtins__") is self._builtins

    def subclasses(self, base: type) -> list[Any]:
        """Return every subclass of `base` that these files define.

        Shims need them all, because the code builds its inner models itself, out of our reach.
        """
        found: list[type] = []
        unvisited = [base]
        while unvisited:
            children: list[type] = type.__subclasses__(unvisited.pop())
            for subclass in children:
                unvisited.append(subclass)
                if self.defines(subclass) and subclass not in found:
                    found.append(subclass)
        return found

    def new_cache(self) -> object:
        """Return an empty KV cache of the class that this code expects."""
        if self._needs_legacy_cache:
            return caches.LegacyDynamicCache()
        return transformers.DynamicCache()

    def _find_file(self, module_name: str) -> Path | None:
        stem = self._folder.joinpath(*module_name.split("."))
        for path in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py"):
            if path.is_file():
                return path
        return None

    def _load_module(self, name: str) -> ModuleType:
        """Return one of the checkpoint's modules, executing it first if need be.

        The name is relative to the folder. The empty name stands for the folder itself.
        """
        full_name = f"{self._package_name}.{name}".rstrip(".")
        if full_name in sys.modules:
            return sys.modules[full_name]

        parent_name, _, child_name = name.rpartition(".")
        parent = self._load_module(parent_name)
        path = self._find_file(name)
        if path is None and not self._folder.joinpath(*name.split(".")).is_dir():
            raise ImportError(f"the checkpoint has no file {name.replace('.', '/')}.py")

        module = ModuleType(full_name)
        is_package = path is None or path.name == "__init__.py"
        module.__package__ = full_name if is_package else parent.__name__
        sys.modules[full_name] = module
        if path is not None:
            try:
                self._execute(module, path)
            except BaseException:
                del sys.modules[full_name]
                raise
        setattr(parent, child_name, module)
        return module

    def _execute(self, module: ModuleType, path: Path) -> None:
        """Rewrite a file's syntax tree, and run it as the body of the module."""
        tree = ast.parse(path.read_bytes(), str(path))
        self._guarded_lines[str(path)] = _find_guarded_lines(tree)
        package_checks.waive_package_checks(tree)
        operands.instrument(tree, path.name)
        vars(module).update(__file__=str(path), __builtins__=self._builtins)
        self._import_depth += 1
        try:
            exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        finally:
            self._import_depth -= 1

    def _is_importing(self) -> bool:
        return self._import_depth > 0

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        """Carry out an `import` statement of the custom code, in place of `__import__`."""
        imported_names = tuple(fromlist or ())
        if level and globals:
            full_name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            return self._import_from_folder(
                full_name[len(self._package_name) + 1 :], imported_names
            )

        top_level_name = name.partition(".")[0]
        try:
            module = builtins.__import__(name, None, None, imported_names)
        except ModuleNotFoundError as error:
            if self._find_file(name) and self._shims.apply("sibling import"):
                sibling = self._import_from_folder(name, imported_names)
                # The statement `import a.b` binds `a`, but `from a.b import c` reads from `a.b`.
                return sibling if imported_names else self._load_module(top_level_name)
            if self._is_import_guarded():
                raise
            if top_level_name != "transformers":
                return self._stub_missing_package(error.name or top_level_name)
            # transformers has lost this whole module, so every name in it will be replaced.
            module = ModuleType(name)

        if top_level_name == "transformers" and imported_names:
            return self._view_of_transformers(module, name, imported_names)
        return module

    def _import_from_folder(self, module_name: str, imported_names: tuple[str, ...]) -> ModuleType:
        """Return one of the checkpoint's modules, having loaded any submodules that are named."""
        module = self._load_module(module_name)
        for name in imported_names:
            submodule_name = f"{module_name}.{name}".lstrip(".")
            if not hasattr(module, name) and self._find_file(submodule_name):
                self._load_module(submodule_name)
        return module

    def _stub_missing_package(self, package_name: str) -> "_MissingPackageStub":
        # An import inside a function runs only when the package is really needed.
        if not self._is_importing() or not self._shims.apply("absent package"):
            raise MissingPackageError.of_module(package_name) from None
        return _MissingPackageStub(package_name, self._is_importing)

    def _view_of_transformers(
        self, module: ModuleType, module_name: str, imported_names: tuple[str, ...]
    ) -> ModuleType:
        """Return a transformers module as the custom code expects it, for one `from ... import`."""
        if "*" in imported_names:
            return module
        # The view's name shows in the message of an ImportError.
        view = ModuleType(f"{module_name} {transformers.__version__}")
        for name in imported_names:
            wants_legacy_cache = name == "DynamicCache" and self._needs_legacy_cache
            value: object
            if wants_legacy_cache and self._shims.apply("cache methods"):
                value = caches.LegacyDynamicCache
            elif hasattr(module, name):
                value = changed.adapt_helper(name, getattr(module, name), self.source, self._shims)
            elif f"{module_name}.{name}" in sys.modules:
                value = sys.modules[f"{module_name}.{name}"]
            elif not self._is_import_guarded() and self._shims.apply("removed helper"):
                value = removed.find_replacement(module_name, name)
            else:
                continue  # Python raises the ImportError for a name that the view lacks.
            setattr(view, name, value)
        return view

    def _is_import_guarded(self) -> bool:
        """Return True if the running import is inside a `try` of the custom code.

        Such an import must be allowed to fail, because the code may choose a path by its failure.
        """
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            for lines in self._guarded_lines.get(frame.f_code.co_filename, ()):
                if frame.f_lineno in lines:
                    return True
            frame = frame.f_back
        return False


def _find_guarded_lines(tree: ast.Module) -> list[range]:
    """Return the range of lines from each `try` to its first `except`."""
    ranges = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Try) and node.handlers:
            ranges.append(range(node.lineno, node.handlers[0].lineno + 1))
    return ranges


class _MissingPackageStub:
    """A stub stands for a package that is not installed, and for anything in that package.

    While the custom code is being imported, it may be called, indexed, used as a decorator or
    subclassed, to no effect. Afterwards, using it raises `MissingPackageError`.
    """

    def __init__(self, package_name: str, is_importing: Callable[[], bool]) -> None:
        self._package_name = package_name
        self._is_importing = is_importing

    def __getattr__(self, name: str) -> Self:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> Self:
        self._refuse_after_import()
        return self

    def __getitem__(self, _: object) -> Self:
        self._refuse_after_import()
        return self

    def __mro_entries__(self, _: object) -> tuple[type]:
        """Return the base class that a subclass of the stub really gets."""

        def construct(*_: object, **__: object) -> None:
            self._refuse_after_import()

        return (type("Absent", (), {"__init__": construct}),)

    def _refuse_after_import(self) -> None:
        if not self._is_importing():
            raise MissingPackageError.of_module(self._package_name)
