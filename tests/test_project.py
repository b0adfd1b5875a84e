"""The project's own files follow its rules about dependencies, imports, assertions and CI."""

import ast
import os
import re
import subprocess
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

import pytest

from tests.support import ROOT

PACKAGES = ("server", "streaming", "worker")
# A requirement such as `ray[serve]>=2.61` starts with the name of its distribution.
DISTRIBUTION_NAME = re.compile(r"[\w-]+")


def syntax_nodes(folder):
    """Yield the path and the node, for each node of each Python file under the folder."""
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield path, node


@cache
def imports():
    """Return the path and the imported module's name, for each import in the three packages."""
    found = []
    for package in PACKAGES:
        for path, node in syntax_nodes(package):
            if isinstance(node, ast.ImportFrom):
                found.append((path, node.module))
            elif isinstance(node, ast.Import):
                found.extend((path, alias.name) for alias in node.names)
    return found


def declared_requirements():
    """Return the requirements that a user may install, by the name of their distribution."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    requirements = project["dependencies"] + extras["ray"] + extras["triton"]
    return {DISTRIBUTION_NAME.match(requirement)[0]: requirement for requirement in requirements}


@pytest.mark.slow
def test_every_imported_package_is_declared():
    imported = {module.partition(".")[0] for _, module in imports()}
    third_party = imported - sys.stdlib_module_names - set(PACKAGES)
    distributions = packages_distributions()
    declared = declared_requirements()
    for module in third_party:
        distribution = distributions.get(module, [module])[0]
        assert distribution.lower().replace("_", "-") in declared


def test_uvicorn_has_an_upper_bound_because_its_internals_are_subclassed():
    assert "<" in declared_requirements()["uvicorn"]


def test_only_the_facades_among_the_sub_packages_import_anything():
    sub_packages_with_imports = set()
    for path, _ in imports():
        is_top_level = path.parent.parent == ROOT
        if path.name == "__init__.py" and not is_top_level:
            sub_packages_with_imports.add(path.parent)
    facades = {ROOT / "worker/api", ROOT / "worker/model/spec", ROOT / "worker/model/reference"}
    assert sub_packages_with_imports == facades


def test_no_assertion_hides_its_value_in_a_tuple():
    """For `assert (a == b, c) == (True, 3)`, pytest would show the value of neither a nor b."""
    offenders = []
    for path, node in syntax_nodes("tests"):
        match node:
            case ast.Assert(test=ast.Compare(left=ast.Tuple(elts=items))):
                if any(isinstance(item, ast.Compare) for item in items):
                    offenders.append(f"{path.name}:{node.lineno}")
    assert offenders == []


@pytest.mark.slow
def test_ci_lets_no_test_skip_for_want_of_a_tool(tmp_path):
    assert "--no-skips" in (ROOT / ".ci/run").read_text()
    (tmp_path / "test_a.py").write_text("import pytest\ndef test(): pytest.skip('needs a tool')")
    # The project's conftest.py and other plugins are left out, because they are slow to import.
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    def exit_status(*flags):
        command = [sys.executable, "-m", "pytest", "-p", "tests.no_skips", *flags]
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return result.returncode

    assert exit_status() == pytest.ExitCode.OK
    assert exit_status("--no-skips") == pytest.ExitCode.TESTS_FAILED
