"""transformers' advice to install GPU kernels is not logged where it does not apply."""

import logging

import pytest

from worker.runners.kernel_warnings import holding_kernel_warnings


@pytest.mark.slow
def test_a_fused_hybrid_is_not_said_to_be_slow(load, published, caplog, monkeypatch):
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    monkeypatch.setattr(logger, "warning_once", logger.warning)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    folder = published("Qwen/Qwen3.5-0.8B")
    assert load(folder).info.runner == "fused"
    assert "much slower" not in caplog.text


def test_other_warnings_of_that_logger_pass(caplog, monkeypatch):
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    with holding_kernel_warnings() as held:
        logger.warning("`f` is falling back to its reference PyTorch implementation")
        logger.warning("something else")
    assert len(held) == 1
    assert set(caplog.messages) == {"something else"}
