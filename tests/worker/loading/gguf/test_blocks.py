"""Each block type has exactly the values that the `gguf` package gives it, in every kernel."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch

from tests.worker.loading.gguf.writing import random_blocks
from worker.kernels.library import Kernels, library_path
from worker.loading.gguf.blocks import HIGH_BITS, KEPT_TYPES, read_blocks
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.linear.torch_codes import CodedMatrix
from worker.quantization.saved import SavedMatrix

every_type = pytest.mark.parametrize("block_type", sorted(KEPT_TYPES), ids=lambda kind: kind.name)


def native_matrices(codes):
    names = Kernels(library_path()).available
    return [NativeMatrix(Kernels(library_path(), name, 2), codes) for name in names]


def read(blocks, block_type):
    """Return some blocks as codes, and as the values that the `gguf` package gives."""
    values = torch.from_numpy(gguf.dequantize(blocks, block_type))
    return read_blocks(torch.from_numpy(blocks), block_type), values


@every_type
@pytest.mark.parametrize("permuted", [False, True])
def test_values_and_products(block_type, permuted):
    block_size, _ = gguf.GGML_QUANT_SIZES[block_type]
    columns = 768 if block_size == 256 else 288
    codes, values = read(random_blocks(block_type, 70, columns), block_type)
    torch.manual_seed(0)
    if permuted:
        order = torch.randperm(columns)
        codes = replace(codes, input_order=order)
        values = values[:, order.argsort()]
    assert torch.equal(codes.all_values(), values)

    x = torch.randn(101, columns)
    expected = x @ values.T
    natives = native_matrices(codes)
    for matrix in [CodedMatrix(codes, torch.device("cpu"), torch.float32), *natives]:
        assert torch.equal(matrix.rows(torch.arange(70)), values)
        assert (matrix.multiply(x) - expected).norm() < 0.012 * expected.norm()
    for matrix in natives:  # The C kernels are batch invariant.
        whole = matrix.multiply(x)
        for count in (1, 2, 3, 7):
            assert torch.equal(matrix.multiply(x[94 : 94 + count]), whole[94 : 94 + count])


@every_type
def test_the_packed_matrix_is_hardly_larger_than_the_file(block_type):
    blocks = random_blocks(block_type, 64, 2048)
    codes, _ = read(blocks, block_type)
    assert native_matrices(codes)[0].nbytes < 1.03 * blocks.nbytes


@every_type
def test_the_planned_size_outside_the_c_kernels_is_the_real_one(block_type):
    blocks = random_blocks(block_type, 64, 2048)
    codes, _ = read(blocks, block_type)
    saved = SavedMatrix("", codes.shape, lambda: codes, blocks.nbytes, HIGH_BITS.get(block_type, 0))
    held = CodedMatrix(codes, torch.device("cpu"), torch.float16)
    assert saved.unpacked_bytes == pytest.approx(held.nbytes, rel=0.05)


@every_type
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_codes_and_inputs_overflow_no_sum(block_type, byte):
    """AVX2 sums in 16 bits, and equal inputs on equal codes are the worst case for that."""
    blocks = random_blocks(block_type, 16, 256)
    codes, _ = read(blocks, block_type)
    for offsets in (codes.column_offsets, codes.high_offsets):
        if offsets is not None:
            blocks[:, np.unique(offsets.numpy() // 8)] = byte
    codes, values = read(blocks, block_type)
    x = torch.stack([torch.ones(256), -torch.ones(256)])
    tolerance = 0.02 * float(values.abs().sum(1).max()) + 1e-6
    for matrix in native_matrices(codes):
        torch.testing.assert_close(matrix.multiply(x), x @ values.T, rtol=0, atol=tolerance)


@every_type
def test_an_input_that_is_not_finite_spoils_only_its_own_row(block_type):
    codes, _ = read(random_blocks(block_type, 16, 256), block_type)
    x = torch.ones(3, 256)
    x[0, 40] = torch.nan
    x[1, 200] = torch.inf
    for matrix in native_matrices(codes):
        assert matrix.multiply(x).isfinite().any(1).tolist() == [False, False, True]
