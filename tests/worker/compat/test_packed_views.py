"""Old code takes its weights apart in any way that torch allows."""

import pytest
import torch

from worker.quantization.linear.matrix import TorchMatrix
from worker.quantization.linear.tensor import PackedTensor

VIEWS = {
    "split": lambda w: w.split(32, 1)[1],
    "chunk": lambda w: w.chunk(2)[1],
    "unbind": lambda w: w.unbind()[3],
    "slice": lambda w: w[8:24, :5],
    "row": lambda w: w[3],
    "view": lambda w: w.view(2, 64, 64),
    "reshape": lambda w: w.reshape(-1),
    "transpose": lambda w: w.transpose(0, 1),
    "unsqueeze": lambda w: w[None],
    "slice of the transpose": lambda w: w.T[4:],
    "slice of data": lambda w: w.data[4:],
    "same type": lambda w: w.float()[4:],
    "other type": lambda w: w.double(),
    "contiguous": lambda w: w.T.contiguous(),
}


@pytest.mark.parametrize("inference", [True, False])
@pytest.mark.parametrize("view", VIEWS)
def test_a_view_of_a_packed_weight_has_its_values(view, inference):
    matrix = TorchMatrix(torch.randn(128, 64, generator=torch.Generator().manual_seed(0)))
    packed = PackedTensor(matrix, torch.float32, False)
    expected = VIEWS[view](packed.unpack())
    with torch.inference_mode(inference):
        torch.testing.assert_close(VIEWS[view](packed) + 0, expected, rtol=0, atol=0)
