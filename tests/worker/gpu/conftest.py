"""These tests use the real GPUs if there are any, and pretend ones otherwise."""

import pytest
import torch

REAL = torch.cuda.device_count()
GPU = f"cuda:{REAL - 1 if REAL else 1}"
needs_two = pytest.mark.skipif(REAL == 1, reason="needs two GPUs")
pretend_only = pytest.mark.skipif(bool(REAL), reason="looks inside the pretend GPUs")


@pytest.fixture(autouse=True)
def gpus(monkeypatch):
    if REAL:
        yield None
        return
    pytest.importorskip("triton")
    from tests.worker.gpu.pretend import Gpus

    with Gpus().install(monkeypatch) as pretended:
        yield pretended
