"""A sample of bench.architectures. test_runners.py has a model for each fused part."""

import pytest

from bench.architectures import examine

FUSED = "gpt2 gpt_bigcode mamba2 gpt_neo gemma3 nemotron persimmon qwen3_moe smollm3 starcoder2"
GENERIC = "falcon_h1 jamba mamba"


@pytest.mark.parametrize("kind", f"{FUSED} {GENERIC}".split())
@pytest.mark.sweep(every=2)
@pytest.mark.slow
def test_is_exact_and_reuses_prefixes(kind):
    result = examine(kind)
    assert result.outcome == "exact", result
    assert result.runner == ("fused" if kind in FUSED.split() else "generic"), result
    assert result.batches and result.reuses, result
