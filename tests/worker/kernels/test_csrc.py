"""These tests check the C sources: their layering, their header, and builds other than ours."""

import ctypes
import graphlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support import ROOT
from worker.kernels import structures
from worker.kernels.library import Kernels, library_path

SOURCES = ROOT / "worker/kernels/csrc"
DRIVER = ROOT / "tests/worker/kernels/driver.c"
COMMON_FLAGS = ["-std=gnu11", "-ffp-contract=off", "-Wall", "-Werror", "-pthread"]
# This matches between two words of a name such as KVCache, but not within MoE or LoRA.
WORD_START = re.compile(r"(?<=.)(?=[A-Z][a-z]{2})")
COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)
# This matches the start of a definition such as `size_t tw_matrix_bytes(const tw_matrix *m) {`.
EXPORTED_FUNCTION = re.compile(r"^(?!static)\w[\w *]*?\b(tw_\w+)\([^;{]*\{", re.MULTILINE)

# Forced inlining is most of the time that a build takes, and changes no result.
# Each 38 trials cover every weight format, once in a matmul and once in a forward pass.
quick_and_thorough = pytest.mark.parametrize(
    ("inlining", "trials"),
    [
        pytest.param(["-DTW_NO_FORCED_INLINING"], "38", id="quick"),
        pytest.param([], "114", id="thorough", marks=pytest.mark.extended),
    ],
)


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program):
            pytest.skip(f"needs {program}")


def build_driver(folder, compiler, flags):
    """Compile the kernels with driver.c, and return the program's path."""
    command = [compiler, *COMMON_FLAGS, *flags]

    def compile_source(source):
        subprocess.run([*command, f"-I{SOURCES}", "-c", source], cwd=folder, check=True)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(pool.map(compile_source, [*SOURCES.glob("*.c"), DRIVER]))
    subprocess.run([*command, *objects, "-lm", "-o", "driver"], cwd=folder, check=True)
    return folder / "driver"


def run_driver(*command):
    """Return the names of the instruction sets that the driver checked."""
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


def calls_between_files():
    """Return, for each C file, the other files whose functions it uses."""
    code_of = {}
    file_of_function = {}
    for path in SOURCES.glob("*.c"):
        code_of[path.name] = COMMENT.sub("", path.read_text())
        for function in EXPORTED_FUNCTION.findall(code_of[path.name]):
            file_of_function[function] = path.name
    calls = {}
    for name, code in code_of.items():
        used_functions = file_of_function.keys() & re.findall(r"\w+", code)
        calls[name] = {file_of_function[function] for function in used_functions} - {name}
    return calls


def test_no_files_call_each_other_in_a_circle():
    calls = calls_between_files()
    assert {"attention.c", "feed_forward.c"} <= calls["decoder.c"]
    graphlib.TopologicalSorter(calls).prepare()

    calls["norm.c"].add("decoder.c")
    with pytest.raises(graphlib.CycleError):
        graphlib.TopologicalSorter(calls).prepare()


@pytest.mark.slow
@quick_and_thorough
def test_clean_under_sanitizers(tmp_path, inlining, trials):
    require_programs("gcc")
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", *inlining]
    driver = build_driver(tmp_path, "gcc", flags)
    assert run_driver(driver, trials) == Kernels(library_path()).available


@pytest.mark.slow
@quick_and_thorough
def test_clang_builds_them(tmp_path, inlining, trials):
    require_programs("clang")
    driver = build_driver(tmp_path, "clang", ["-O1", *inlining])
    assert run_driver(driver, trials)[-1] == "portable"


UNROLLED_SUMS = """
#include "common.h"
typedef float vector __attribute__((vector_size(16)));

TW_INLINE void add_columns(const int rows, const vector *x, int cols, vector *sums) {
    for (int col = 0; col < cols; col++) {
        TW_UNROLL
        for (int r = 0; r < rows; r++) {
            sums[r] += x[col * 8 + r];
        }
    }
}

vector sum_of_rows(const vector *x, int cols, int rows) {
    vector sums[8] = {0};
    if (rows == 4) {
        add_columns(4, x, cols, sums);
    } else {
        add_columns(3, x, cols, sums);
    }
    return sums[0] + sums[1] + sums[2] + sums[3];
}
"""


def test_clang_keeps_the_sums_of_an_unrolled_loop_in_registers():
    require_programs("clang")
    command = ["clang", "-O3", f"-I{SOURCES}", "-S", "-emit-llvm", "-xc", "-", "-o", "-"]
    result = subprocess.run(command, input=UNROLLED_SUMS, capture_output=True, text=True)
    assert "fadd <4 x float>" in result.stdout, result.stderr
    assert "alloca" not in result.stdout  # This instruction reserves memory on the stack.


@pytest.mark.slow
@quick_and_thorough
def test_neon_under_emulation(tmp_path, inlining, trials):
    require_programs("aarch64-linux-gnu-gcc", "qemu-aarch64")
    driver = build_driver(tmp_path, "aarch64-linux-gnu-gcc", ["-O1", "-static", *inlining])
    assert run_driver("qemu-aarch64", driver, trials) == ["neon-dot", "neon", "portable"]
    # A Cortex-A72 has no dot product instruction.
    assert run_driver("qemu-aarch64", "-cpu", "cortex-a72", driver, "5") == ["neon", "portable"]


@pytest.mark.slow
def test_the_structures_mirror_the_header(tmp_path):
    expected = {}  # This maps C expressions to the values that ctypes implies for them.
    for name, structure in vars(structures).items():
        if not hasattr(structure, "_fields_"):
            continue
        c_type = "tw_" + WORD_START.sub("_", name).lower()
        expected[f"sizeof({c_type})"] = ctypes.sizeof(structure)
        for field, field_type in structure._fields_:
            member = f"(({c_type} *)0)->{field}"
            expected[f"offsetof({c_type}, {field})"] = getattr(structure, field).offset
            expected[f"sizeof({member})"] = ctypes.sizeof(field_type)
            expected[f"_Generic({member}, float: 1, default: 0)"] = field_type is ctypes.c_float
    assert len(expected) > 200

    prints = "".join(f'printf("%d ", (int)({expression}));' for expression in expected)
    source = f'#include <stdio.h>\n#include "tokenwell.h"\nint main(void) {{ {prints} }}'
    program = tmp_path / "sizes"
    command = ["cc", f"-I{SOURCES}", "-xc", "-", "-o", program]
    subprocess.run(command, input=source.encode(), check=True)
    printed = map(int, subprocess.check_output(program).split())
    assert dict(zip(expected, printed, strict=True)) == expected


def test_a_structure_refuses_a_misspelled_field():
    with pytest.raises(TypeError, match="no field epsilom"):
        structures.Norm(epsilom=1.0)
