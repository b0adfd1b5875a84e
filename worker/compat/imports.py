"""Importing a checkpoint's code with an `import` statement of its own.

transformers' loader copies the files to `transformers_modules` and refuses them if a static scan
finds any missing package. Here they run in place, as a package that nothing else refers to.
"""

import ast
import builtins
import importlib
import importlib.util
import sys
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from worker.compat import caches, flash, operands, removed, signatures
from worker.compat.shims import Shims
from worker.errors import MissingPackageError

PACKAGE_PREFIX = "checkpoint_code_"


class CustomCode:
    """The Python files of one folder."""

    def __init__(self, folder: Path, shims: Shims) -> None:
        self._folder = folder
        self._shims = shims
        self._package = f"{PACKAGE_PREFIX}{uuid.uuid4().hex[:8]}"
        self.waiver = flash.Waiver(shims)
        self._builtins = {
            **vars(builtins),
            "__import__": self._import,
            flash.WAIVER: self.waiver,
            operands.HOOK: operands.note,
        }
        self._try_bodies: dict[str, list[range]] = {}
        self._depth = 0  # of modules being executed
        self.source = "\n".join(p.read_text("utf-8", "replace") for p in folder.glob("*.py"))
        self._old_cache = caches.wants_old_cache(self.source)
        root = sys.modules[self._package] = ModuleType(self._package)
        root.__path__ = []

    def find_class(self, reference: str) -> Any:
        """The class that an `auto_map` entry such as `modeling_x.XModel` names."""
        module, _, name = reference.rpartition(".")
        return getattr(self._load(module), name)

    def defines(self, value: object) -> bool:
        """Whether a class or function was written in these files."""
        return str(getattr(value, "__module__", "")).partition(".")[0] == self._package

    def owns(self, namespace: dict[str, Any]) -> bool:
        """Whether these are the globals of one of these files."""
        return namespace.get("__builtins__") is self._builtins

    def subclasses(self, base: type) -> list[Any]:
        """All that these files define: inner ones are built by the code, out of our reach."""
        found, stack = dict[type, None](), [base]
        while stack:
            children: list[type] = type.__subclasses__(stack.pop())
            stack += children
            found.update(dict.fromkeys(filter(self.defines, children)))
        return list(found)

    def new_cache(self) -> Any:
        return caches.OldDynamicCache() if self._old_cache else caches.DynamicCache()

    def _file_of(self, name: str) -> Path | None:
        base = self._folder.joinpath(*name.split("."))
        candidates = (base.with_name(f"{base.name}.py"), base / "__init__.py")
        return next((path for path in candidates if path.is_file()), None)

    def _load(self, name: str) -> ModuleType:
        full_name = f"{self._package}.{name}".rstrip(".")
        if full_name in sys.modules:
            return sys.modules[full_name]
        parent_name, _, leaf = name.rpartition(".")
        parent, path = self._load(parent_name), self._file_of(name)
        if path is None and not self._folder.joinpath(*name.split(".")).is_dir():
            raise ImportError(f"the checkpoint has no file {name.replace('.', '/')}.py")
        module = sys.modules[full_name] = ModuleType(full_name)
        is_package = path is None or path.name == "__init__.py"
        module.__package__ = full_name if is_package else parent.__name__
        if path is not None:
            try:
                self._execute(module, path)
            except BaseException:
                del sys.modules[full_name]
                raise
        setattr(parent, leaf, module)
        return module

    def _execute(self, module: ModuleType, path: Path) -> None:
        tree = ast.parse(path.read_bytes(), str(path))
        self._try_bodies[str(path)] = [
            range(node.lineno, node.handlers[0].lineno + 1)
            for node in ast.walk(tree)
            if isinstance(node, ast.Try) and node.handlers
        ]
        flash.mark_demands(tree)
        operands.instrument(tree, path.name)
        vars(module).update(__file__=str(path), __builtins__=self._builtins)
        self._depth += 1
        try:
            exec(compile(tree, str(path), "exec", dont_inherit=True), vars(module))
        finally:
            self._depth -= 1

    def _import(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: object = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> object:
        names = tuple(fromlist or ())
        top = name.partition(".")[0]
        if level and globals:
            full_name = importlib.util.resolve_name("." * level + name, globals["__package__"])
            return self._import_own(full_name[len(self._package) + 1 :], names)
        try:
            module = builtins.__import__(name, None, None, names)
        except ModuleNotFoundError as error:
            if self._file_of(name) and self._shims.apply("sibling import"):
                own = self._import_own(name, names)
                return own if names else self._load(top)
            if self._is_guarded():
                raise
            if top != "transformers":
                if not self._depth or not self._shims.apply("absent package"):
                    raise MissingPackageError(error.name or top) from None
                return _StandIn(error.name or top, lambda: self._depth > 0)
            module = ModuleType(name)
        return self._view(module, name, names) if top == "transformers" and names else module

    def _import_own(self, name: str, names: tuple[str, ...]) -> ModuleType:
        module = self._load(name)
        for item in names:
            child = f"{name}.{item}".lstrip(".")
            if not hasattr(module, item) and self._file_of(child):
                self._load(child)
        return module

    def _view(self, module: ModuleType, name: str, names: tuple[str, ...]) -> ModuleType:
        """A transformers module as the code expects it, for one `from ... import`."""
        if "*" in names:
            return module
        view = ModuleType(f"{name} {importlib.import_module('transformers').__version__}")
        for item in names:
            if item == "DynamicCache" and self._old_cache and self._shims.apply("cache methods"):
                value: object = caches.OldDynamicCache
            elif hasattr(module, item):
                value = signatures.as_called_by(
                    self.source, getattr(module, item), item, self._shims
                )
            elif f"{name}.{item}" in sys.modules:
                value = sys.modules[f"{name}.{item}"]
            elif not self._is_guarded() and self._shims.apply("removed helper"):
                value = removed.replacement(name, item)
            else:
                continue
            setattr(view, item, value)
        return view

    def _is_guarded(self) -> bool:
        """Whether the code is ready for this import to fail. Then it must: it may be a switch."""
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            bodies = self._try_bodies.get(frame.f_code.co_filename, ())
            if any(frame.f_lineno in body for body in bodies):
                return True
            frame = frame.f_back
        return False


class _StandIn:
    """An absent package, or anything in it. Inert during import; afterwards, an error to use."""

    def __init__(self, package: str, importing: Callable[[], bool]) -> None:
        self._package = package
        self._importing = importing

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *_: object, **__: object) -> "_StandIn":
        if not self._importing():
            raise MissingPackageError(self._package)
        return self

    def __getitem__(self, _: object) -> "_StandIn":
        return self()

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (type("Absent", (), {"__init__": lambda *_, **__: self()}),)
