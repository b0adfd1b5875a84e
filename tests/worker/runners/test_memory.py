"""The memory budget, on models whose cache is large beside their weights."""

from types import SimpleNamespace

import pytest

from bench.memory import measure_memory_growth, save_cache_heavy_model
from tests.support import give_own_code, ids_of, reference_ids, save_tiny, start
from worker import LoadError
from worker.options import WorkerOptions
from worker.runners.capacity import Footprint, MemoryBudget

MB = 10**6


@pytest.mark.parametrize(
    ("runner", "requests", "prompt"),
    [("fused", 36, 190), ("generic", 36, 190), ("generic", 4, 1900)],
)
@pytest.mark.sweep(every=3)
@pytest.mark.slow
def test_a_full_batch_stays_within_the_budget(tmp_path, runner, requests, prompt):
    save_cache_heavy_model(str(tmp_path), layers=8)
    flags = ["--runner", runner, "--max-memory", "300MB", "--kv-cache-size", "220MB"]
    assert (
        150 * MB < measure_memory_growth(str(tmp_path), flags, requests, prompt, new=40) < 300 * MB
    )


@pytest.mark.parametrize("grows", [False, True])
@pytest.mark.slow
def test_state_that_each_row_allocates_at_once_is_counted(load, tmp_path, caplog, grows):
    folder, model = save_tiny(tmp_path, "llama" if grows else "mamba")
    base = type(model).__name__
    give_own_code(
        folder,
        f"import torch\nfrom transformers import {base}\n"
        f"class Own({base}):\n"
        "    def __call__(self, **inputs):\n"
        "        output = super().__call__(**inputs)\n"
        "        for cache in (v for v in output.values() if hasattr(v, 'layers')):\n"
        "            if not hasattr(cache, 'context'):\n"
        "                cache.context = torch.zeros(len(inputs['input_ids']), 2_500_000)\n"
        "        return output\n",
    )
    worker = load(folder, runner="generic", max_memory="100MB")
    assert worker.info.max_batch_size == 4
    assert 40 * MB < worker.info.cache_bytes < 90 * MB
    assert "Lowered the batch" in caplog.text
    streams = [start(worker, [5, 6, 7], 6) for _ in range(6)]
    assert list(map(ids_of, streams)) == [reference_ids(model, [5, 6, 7], 6)] * 6
    with pytest.raises(LoadError, match=r"One sequence's state takes 10\.0 MB"):
        load(folder, runner="generic", max_memory="15MB")


def test_a_forward_is_as_long_as_the_budget_allows(load, old_checkpoint):
    each = load(old_checkpoint("prefix")).engine.runner.capacity.footprint
    assert each.per_new_token > 64 * 4 and each.per_token_pair >= 4
    plan = SimpleNamespace(weight_bytes_per_device=[0], layer_shares=[1])
    budget = MemoryBudget(100_000, ["cpu"], [400 * MB], plan, WorkerOptions(kv_cache_size="200MB"))
    whole, chunked = (
        budget.capacity(Footprint(1000, per_token_pair=100), c) for c in (False, True)
    )
    assert whole.context_length == 1341  # the root of 180 MB / 100
    assert (chunked.context_length, chunked.max_forward_tokens(10_000)) == (100_000, 180)
