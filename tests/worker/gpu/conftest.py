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
    from worker import model_worker

    load_and_run = model_worker._load_and_run

    def load_and_run_on_pretend_gpus(*arguments):
        with pretended:
            load_and_run(*arguments)

    monkeypatch.setattr(model_worker, "_load_and_run", load_and_run_on_pretend_gpus)
    with Gpus().install(monkeypatch.setattr) as pretended:
        yield pretended


@pytest.fixture
def pretend_card(monkeypatch):
    """Return a function that makes the kernels choose their tiles as for another GPU."""
    from worker.runners.backends.triton import cards

    def pretend(cores=1, capability=(8, 0)):
        monkeypatch.setattr(cards, "card_of", lambda _: cards.GpuProperties(cores, capability))

    return pretend
