"""The C kernels against torch, under a sanitizer, and on Arm."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from tests.support import ROOT
from worker.kernels import structures
from worker.kernels.library import Kernels, library_path
from worker.quantization import scales as quantize
from worker.quantization.linear.bnb import Nf4Matrix
from worker.quantization.linear.matrix import NativeMatrix, TorchMatrix
from worker.quantization.linear.tensor import PackedTensor

SOURCES = ROOT / "worker/kernels/csrc"
SETS = Kernels(library_path()).available


def packed(kernels, weight, kind):
    """The matrix, and the values that it should hold."""
    if kind == "nf4":
        weight = functional.pad(weight, (0, -weight.shape[1] % 64))
        return NativeMatrix(kernels, weight, quantize.nf4(weight)), quantize.rounded_to_nf4(weight)
    if kind == "int8":
        return NativeMatrix(kernels, weight, quantize.int8(weight)), weight
    weight = weight.to(getattr(torch, kind))
    return NativeMatrix(kernels, weight), weight.float()


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("kind", ["float32", "float16", "bfloat16", "int8", "nf4"])
@pytest.mark.parametrize("name", SETS)
@settings(max_examples=25)
@given(
    st.integers(1, 200), st.integers(1, 300), st.integers(1, 120), st.sampled_from([1e-3, 1, 50])
)
@example(1, 1, 1, 1)
def test_products_agree_with_torch(name, kind, rows, cols, count, size):
    torch.manual_seed(rows)
    kernels = Kernels(library_path(), name, threads=3)
    matrix, values = packed(kernels, torch.randn(rows, cols) * size, kind)
    held = matrix.rows(torch.arange(rows))
    assert relative_error(held, values) <= (0.01 if kind in ("int8", "nf4") else 0)

    x = torch.randn(count, matrix.shape[1])
    y = matrix.multiply(x)
    rounds_inputs = kind in ("int8", "nf4") or (kind, name) == ("bfloat16", "avx512-bf16")
    bound = (0.03 if rounds_inputs else 1e-5) * x.norm(dim=1)[:, None] * held.norm(dim=1)
    assert ((y - x @ held.T).abs() <= bound * min(1, 2 / cols**0.5)).all()
    kernels.context.launch = None  # our own pool of threads, as on a torch without OpenMP
    assert torch.equal(matrix.multiply(x[-1:]), y[-1:])


@pytest.mark.parametrize("cols", [32, 64, 65, 72, 96, 160])
@torch.compiler.set_stance("force_eager")  # or bitsandbytes compiles for a minute at an odd size
def test_nf4_blocks_that_cross_rows_keep_their_own_scales(cols):
    torch.manual_seed(0)
    weight, x = torch.randn(33, cols) * torch.rand(33, 1).mul(3).exp(), torch.randn(8, cols)
    matrix = Nf4Matrix.of(weight, torch.float32)
    for values in (quantize.rounded_to_nf4(weight), matrix.rows(torch.arange(33))):
        assert relative_error(values, weight) < 0.13
    assert relative_error(matrix.multiply(x), x @ weight.T) < 0.15


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("kind", ["int8", "nf4"])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_input_spoils_its_own_row_only(name, kind, value):
    matrix, _ = packed(Kernels(library_path(), name), torch.randn(20, 128), kind)
    x = torch.randn(3, 128)
    x[1, 70], x[2] = value, 0
    y = matrix.multiply(x)
    assert (y.isfinite().sum(1).tolist(), y[2].abs().max()) == ([20, 0, 20], 0)


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("kind", ["int8", "nf4"])
def test_no_inputs_overflow_a_sum(name, kind):
    """The largest weights, with the signs of the inputs or against them."""
    torch.manual_seed(0)
    sizes = torch.cat(
        [torch.ones(30, 64), torch.rand(30, 64) < torch.rand(30, 1), torch.rand(30, 64)]
    )
    signs = torch.cat([torch.ones(1, 64), torch.randn(2, 64).sign()]).repeat(30, 1)
    x = (sizes + 1e-3) * signs
    matrix, _ = packed(Kernels(library_path(), name), torch.cat([signs, -signs]), kind)
    expected = x @ matrix.rows(torch.arange(180)).T
    assert ((matrix.multiply(x) - expected).abs() <= 0.1 * x.abs().sum(1, keepdim=True)).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_nf4_codes_and_scales_are_bitsandbytes_own(dtype):
    torch.manual_seed(0)
    weight = (torch.randn(1100, 1024) * torch.rand(1100, 1)).to(dtype)
    how, bnb = quantize.nf4(weight), quantize.bitsandbytes_functions()
    nibbles, state = bnb.quantize_4bit(weight, quant_type="nf4", compress_statistics=True)
    codes = torch.stack([nibbles >> 4, nibbles & 15], -1).view(1100, 16, 64).long()
    scales = bnb.dequantize_blockwise(state.absmax, state.state2) + state.offset
    assert torch.equal(how.scales.flatten(), scales)
    ours = NativeMatrix(Kernels(library_path()), weight, how).rows(torch.arange(1100))
    levels = ours.view(1100, 16, 64) / how.scales[..., None]
    assert torch.equal((levels[..., None] - how.levels).abs().argmin(-1), codes)


@pytest.mark.parametrize("count", [1, 100])
def test_torch_fallback(count):
    weight, x = torch.randn(37, 75), torch.randn(count, 75)
    assert relative_error(TorchMatrix(weight).multiply(x), x @ weight.T) < 0.02


@torch.inference_mode()
def test_a_packed_weight_acts_as_the_tensor_it_replaces():
    weight, x, bias = torch.randn(30, 50), torch.randn(4, 50), torch.randn(30)
    stand_in = PackedTensor(NativeMatrix(Kernels(library_path()), weight), torch.float32, False)
    for use in (
        lambda w: functional.linear(x, w, bias=bias),
        lambda w: torch.addmm(bias, x, w.t()),
        lambda w: x[None] @ w.T,
        lambda w: w @ x.T,
        lambda w: functional.embedding(torch.tensor([[29, 0]]), w),
        lambda w: functional.normalize(w)[3:],
    ):
        torch.testing.assert_close(use(stand_in), use(weight))
    stand_in.T.mul_(2)
    torch.testing.assert_close(x @ stand_in.T, x @ weight.T * 2)
    with pytest.raises(IndexError):
        functional.embedding(torch.tensor([30]), stand_in)


@pytest.mark.parametrize("kind", ["bfloat16", "int8", "nf4"])
def test_rescaling_in_place_keeps_the_codes(kind):
    matrix, _ = packed(Kernels(library_path()), torch.randn(20, 128), kind)
    weight = PackedTensor(matrix, torch.float32, False)
    before = weight.unpack()
    weight.div_(4)
    assert relative_error(weight.unpack() * 4, before) < 0.005


def run_driver(folder, compiler, flags, emulator=()):
    for tool in (compiler, *emulator[:1]):
        if not shutil.which(tool):
            pytest.skip(f"needs {tool}")
    base = [compiler, "-std=gnu11", "-ffp-contract=off", "-Wall", "-Werror", "-pthread", *flags]

    def compile_one(source):
        subprocess.run([*base, f"-I{SOURCES}", "-c", source], cwd=folder, check=True)
        return f"{source.stem}.o"

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        objects = list(
            pool.map(compile_one, [*SOURCES.glob("*.c"), ROOT / "tests/worker/kernels/driver.c"])
        )
    subprocess.run([*base, *objects, "-lm", "-o", "driver"], cwd=folder, check=True)
    result = subprocess.run([*emulator, folder / "driver"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout.split()


def test_clean_under_sanitizers(tmp_path):
    flags = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert run_driver(tmp_path, "gcc", flags) == SETS


def test_clang_builds_them(tmp_path):
    assert run_driver(tmp_path, "clang", ["-O1"])[-1] == "portable"


def test_neon_under_emulation(tmp_path):
    sets = run_driver(tmp_path, "aarch64-linux-gnu-gcc", ["-O1", "-static"], ["qemu-aarch64"])
    assert sets == ["neon-dot", "neon", "portable"]
    older = subprocess.check_output(
        ["qemu-aarch64", "-cpu", "cortex-a72", tmp_path / "driver", "5"]
    )
    assert older.split() == [b"neon", b"portable"]


def test_the_structures_mirror_the_header(tmp_path):
    expected, lines = [], []
    for name, cls in vars(structures).items():
        if isinstance(cls, type) and issubclass(cls, ctypes.Structure) and hasattr(cls, "_fields_"):
            struct = f"tw_{name.lower()}"
            expected.append(ctypes.sizeof(cls))
            lines.append(f"sizeof({struct})")
            for field, kind in cls._fields_:
                member = f"(({struct} *)0)->{field}"
                expected += [
                    getattr(cls, field).offset,
                    ctypes.sizeof(kind),
                    kind is ctypes.c_float,
                ]
                lines += [f"offsetof({struct}, {field})", f"sizeof({member})"]
                lines.append(f"(size_t)_Generic({member}, float: 1, default: 0)")
    prints = "".join(f'printf("%zu ", {line});' for line in lines)
    source = f'#include <stdio.h>\n#include "tokenwell.h"\nint main(void) {{ {prints} }}'
    program = tmp_path / "sizes"
    subprocess.run(
        ["cc", f"-I{SOURCES}", "-xc", "-", "-o", program], input=source.encode(), check=True
    )
    assert len(expected) > 200
    assert list(map(int, subprocess.check_output(program).split())) == expected
    with pytest.raises(TypeError, match="no field epsilom"):
        structures.Norm(epsilom=1.0)


@pytest.mark.parametrize("inference", [False, True])
def test_a_write_to_part_of_a_packed_weight_is_never_lost(inference):
    weight = PackedTensor(
        NativeMatrix(Kernels(library_path()), torch.ones(4, 8)), torch.float32, False
    )
    with torch.inference_mode(inference):
        weight[1] = 5
        assert weight.unpack()[:, 0].tolist() == [1, 5, 1, 1]
        with pytest.raises(NotImplementedError, match="part of a packed weight"):
            weight.split(2)[0].mul_(2)
