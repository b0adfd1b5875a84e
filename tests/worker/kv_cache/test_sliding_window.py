"""Sliding-window layers hold only their window, and the output is still that of `generate`."""

import numpy as np
import pytest

from tests.support import Tap, ids_of, reference_ids, save_tiny, staggered, start
from worker.kv_cache.page_pool import PAGE_SIZE

WINDOW = 40
PROMPT = np.random.RandomState(0).randint(3, 380, 8 * WINDOW).tolist()
LAYER_TYPES = {
    "hybrid": ["sliding_attention"] * 3 + ["full_attention"],
    "sliding": ["sliding_attention"] * 4,
}
LAYER_PAGE_BYTES = 16 * 256  # One page of one layer takes this much.
OPTIONS = {"max_model_len": 352, "max_step_tokens": 16, "runner": "fused"}


@pytest.fixture(scope="module", params=LAYER_TYPES)
def checkpoint(request, tmp_path_factory):
    """Return a folder, the model in it, and a cache size that holds one context and no more."""
    folder, model = save_tiny(
        tmp_path_factory.mktemp(request.param),
        "qwen2",
        num_hidden_layers=4,
        use_sliding_window=True,
        sliding_window=WINDOW,
        layer_types=LAYER_TYPES[request.param],
    )
    # A context is 22 pages. A window, a step and their margins are 6.
    num_layer_pages = 3 * 6 + 22 if request.param == "hybrid" else 4 * 6
    return folder, model, num_layer_pages * LAYER_PAGE_BYTES


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_eight_windows_fit_in_less_than_half_of_a_full_cache(load, checkpoint, kernels):
    folder, model, cache_size = checkpoint
    assert cache_size < 4 * 22 * LAYER_PAGE_BYTES / 2
    worker = load(folder, kernels=kernels, kv_cache_size=cache_size, **OPTIONS)
    reply = ids_of(start(worker, PROMPT, 12))
    assert reply == reference_ids(model, PROMPT, 12)

    # The next turn finds the window at the end of the last one.
    follow_up = [*PROMPT, *reply, 7]
    events = list(start(worker, follow_up, 8))
    assert ids_of(events) == reference_ids(model, follow_up, 8)
    assert events[-1].usage.cached_tokens == len(PROMPT) + 11

    # An earlier window has been evicted, so this prefix is no hit.
    events = list(start(worker, PROMPT[:100], 8))
    assert ids_of(events) == reference_ids(model, PROMPT[:100], 8)
    assert events[-1].usage.cached_tokens == 0


def test_a_released_window_is_a_prefix_hit_while_memory_lasts(load, checkpoint):
    folder, model, _ = checkpoint
    worker = load(folder, **OPTIONS)
    list(start(worker, PROMPT, 1))
    prompts = [[*PROMPT[:100], 5], [*PROMPT[:200], 6]]
    results = staggered(worker, prompts, [8, 8])
    assert [ids_of(events) for events in results] == [reference_ids(model, p, 8) for p in prompts]
    assert [events[-1].usage.cached_tokens for events in results] == [96, 192]


@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_released_page_is_never_read(load, checkpoint, kernels):
    """Each released entry is pointed at a page of NaN, which would get through any mask."""
    folder, model, _ = checkpoint
    worker = load(folder, kernels=kernels, **OPTIONS)
    runner = worker.engine.runner
    groups = runner.traits.cache_layout.groups
    nan_page = worker.engine.scheduler.cache.pool.allocate()
    for buffer in runner.backend._caches._buffers:
        if kernels == "torch":
            buffer.view(2, -1, PAGE_SIZE, *buffer.shape[2:]).numpy()[:, nan_page] = np.nan
        else:
            buffer[:, nan_page] = 0xFF
    redirected = []

    def redirect_released_pages(chunks):
        for chunk in chunks:
            for group, table in zip(groups, chunk.page_tables, strict=True):
                for index in range(group.first_page(chunk.start)):
                    table[index] = nan_page
                    redirected.append(index)

    Tap(worker).before = redirect_released_pages
    assert ids_of(start(worker, PROMPT, 8)) == reference_ids(model, PROMPT, 8)
    assert max(redirected) == 16
