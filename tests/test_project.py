"""Rules about the project's own files."""

import ast
import re
import subprocess
import sys
import tomllib
from importlib.metadata import packages_distributions

from tests.support import ROOT

PACKAGES = ("server", "streaming", "worker")


def nodes(*folders):
    for path in (path for folder in folders for path in (ROOT / folder).rglob("*.py")):
        yield from ((path, node) for node in ast.walk(ast.parse(path.read_bytes())))


def test_what_is_imported_is_declared_and_what_is_subclassed_is_bounded():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [
        line for extra in ("ray", "triton") for line in project["optional-dependencies"][extra]
    ]
    declared = {re.match(r"[\w-]+", line)[0]: line for line in lines}
    modules = set()
    for _, node in nodes(*PACKAGES):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = (
                [node.module] if isinstance(node, ast.ImportFrom) else [n.name for n in node.names]
            )
            modules.update(name.partition(".")[0] for name in names)
    owners = packages_distributions()
    for module in modules - {*sys.stdlib_module_names, *PACKAGES}:
        assert owners.get(module, [module])[0].lower().replace("_", "-") in declared
    assert "<" in declared["uvicorn"]


def test_sub_packages_import_nothing_except_the_api():
    imports = [
        path for path, node in nodes(*PACKAGES) if isinstance(node, ast.Import | ast.ImportFrom)
    ]
    packages = {p.parent for p in imports if p.name == "__init__.py" and p.parents[1] != ROOT}
    assert packages == {ROOT / "worker/api"}


def test_no_assertion_hides_its_value_in_a_tuple():
    """pytest shows `(False, 3) == (True, 3)`, and nothing of what was false."""
    hiding = [
        f"{path.name}:{node.lineno}"
        for path, node in nodes("tests")
        if isinstance(node, ast.Assert)
        and isinstance(node.test, ast.Compare)
        and isinstance(node.test.left, ast.Tuple)
        and any(isinstance(item, ast.Compare) for item in node.test.left.elts)
    ]
    assert hiding == []


def test_ci_lets_no_test_skip_for_want_of_a_tool(tmp_path):
    assert "--no-skips" in (ROOT / ".ci/run").read_text()
    (tmp_path / "test_a.py").write_text("import pytest\ndef test(): pytest.skip('needs a tool')")
    arguments = [sys.executable, "-m", "pytest", "-p", "tests.no_skips", tmp_path]
    for flags, status in (([], 0), (["--no-skips"], 1)):
        assert subprocess.run(arguments + flags, cwd=ROOT, capture_output=True).returncode == status
