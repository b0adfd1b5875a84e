"""The taint analysis holds a model's code to its rules, and exempts the quantized matmuls."""

import torch

from worker.model.dataflow.findings import Origin
from worker.model.dataflow.taint import TaintTracker
from worker.quantization.linear.tensor import PackedStack, PackedTensor
from worker.quantization.linear.torch_int8 import TorchInt8Matrix


def violations_of(compute):
    """Return the violations that a function commits on activations of two experts."""
    tracker = TaintTracker(idealize=False)
    activations = torch.ones(2, 3, 64)
    tracker.mark(activations, Origin.ACTIVATIONS)
    with tracker.observing() as observations:
        compute(activations)
    return observations.violations


def test_a_model_may_not_branch_on_an_activation():
    violations = violations_of(lambda activations: bool(activations.any()))
    assert "branches on the values of activations (any at test_taint.py" in violations[0]


def test_a_quantized_matmul_may_branch_on_an_activation():
    """A batched matmul by packed experts skips each expert whose input is all zeros."""
    expert = PackedTensor(TorchInt8Matrix(torch.ones(16, 64)), torch.float32, transposed=True)
    stack = PackedStack([expert, expert])
    assert violations_of(lambda activations: torch.bmm(activations, stack)) == []
