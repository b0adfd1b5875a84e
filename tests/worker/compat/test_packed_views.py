"""A packed weight must support every view that old code may take of a plain one."""

import pytest
import torch

from worker.quantization.linear.tensor import PackedTensor
from worker.quantization.linear.torch_int8 import TorchInt8Matrix

VIEWS = {
    "split": lambda weight: weight.split(32, 1)[1],
    "chunk": lambda weight: weight.chunk(2)[1],
    "unbind": lambda weight: weight.unbind()[3],
    "slice": lambda weight: weight[8:24, :5],
    "row": lambda weight: weight[3],
    "view": lambda weight: weight.view(2, 64, 64),
    "reshape": lambda weight: weight.reshape(-1),
    "transpose": lambda weight: weight.transpose(0, 1),
    "unsqueeze": lambda weight: weight[None],
    "slice of the transpose": lambda weight: weight.T[4:],
    "slice of data": lambda weight: weight.data[4:],
    "same type": lambda weight: weight.float()[4:],
    "other type": lambda weight: weight.double(),
    "contiguous": lambda weight: weight.T.contiguous(),
}


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_packed_weight_has_its_values(view, inference):
    matrix = TorchInt8Matrix(torch.randn(128, 64, generator=torch.Generator().manual_seed(0)))
    packed = PackedTensor(matrix, torch.float32, False)
    expected = VIEWS[view](packed.unpack())
    with torch.inference_mode(inference):
        torch.testing.assert_close(VIEWS[view](packed) + 0, expected, rtol=0, atol=0)
