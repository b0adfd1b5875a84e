"""These tests divide the layers of published models into KV cache groups."""

import pytest

from worker.kv_cache.spec import (
    BufferSpec,
    FullAttentionSpec,
    RecurrentSpec,
    SharedCacheSpec,
    SlidingWindowSpec,
    plan_layout,
)

BUFFER = BufferSpec(num_kv_heads=4, head_dim=256, dtype="float16")


def specs(num_layers, window, full_every):
    """Every `full_every`-th layer has full attention, as in Gemma."""
    layers = []
    for number in range(1, num_layers + 1):
        is_full = number % full_every == 0
        layers.append(FullAttentionSpec(BUFFER) if is_full else SlidingWindowSpec(BUFFER, window))
    return layers


@pytest.mark.parametrize(
    ("layers", "num_groups", "num_buffers"),
    [
        pytest.param(specs(32, 0, full_every=1), 1, 32, id="Llama 3 8B"),
        pytest.param(specs(32, 4096, full_every=99), 1, 32, id="Mistral 7B"),
        pytest.param(specs(42, 4096, full_every=2), 2, 21, id="Gemma 2 9B"),
        pytest.param(specs(26, 512, full_every=6), 7, 4, id="Gemma 3 1B"),
        pytest.param(specs(48, 1024, full_every=6), 6, 8, id="Gemma 3 12B"),
        pytest.param(specs(62, 1024, full_every=6), 5, 13, id="Gemma 3 27B"),
    ],
)
def test_each_layer_gets_a_place_of_its_own_with_its_window(layers, num_groups, num_buffers):
    layout = plan_layout(layers, context=32768, max_step_tokens=512)
    assert (len(layout.groups), len(layout.buffers)) == (num_groups, num_buffers)
    assert len(set(layout.placements)) == len(layers)
    for spec, placement in zip(layers, layout.placements, strict=True):
        assert layout.groups[placement.group].window == getattr(spec, "window", None)


def test_layers_that_cannot_share_buffers_keep_every_position():
    wider = FullAttentionSpec(BufferSpec(3, 512, "float16"))
    layout = plan_layout([SlidingWindowSpec(BUFFER, 64), wider], context=4096, max_step_tokens=512)
    assert [group.window for group in layout.groups] == [None]
    assert layout.buffers == (BUFFER, wider.buffer)


def test_gemma_4_e2b_packs_narrow_layers_and_shares_the_last_ones():
    window = SlidingWindowSpec(BufferSpec(1, 256, "float16"), 512)
    full = FullAttentionSpec(BufferSpec(1, 512, "float16"))
    shared = [SharedCacheSpec(13)] * 4 + [SharedCacheSpec(14)]
    layout = plan_layout([*[window] * 4, full] * 3 + shared * 4, 131072, max_step_tokens=512)
    assert [group.window for group in layout.groups] == [512, 512, None]
    assert layout.buffers == (full.buffer,) * 3
    assert len(set(layout.placements[:15])) == 15
    assert set(layout.placements[15:]) == set(layout.placements[13:15])


def test_recurrent_layers_take_a_state_slot_and_no_pages():
    layers = [RecurrentSpec(1000), None, FullAttentionSpec(BUFFER), RecurrentSpec(24)]
    layout = plan_layout(layers, context=4096, max_step_tokens=512)
    assert layout.state_bytes == 4096
    assert layout.bytes_per_slot == BUFFER.bytes_per_token
    assert [placement is not None for placement in layout.placements] == [False, False, True, False]


def test_a_window_as_long_as_the_context_is_full_attention():
    layout = plan_layout(specs(4, 4096, full_every=2), context=4096, max_step_tokens=512)
    assert [group.window for group in layout.groups] == [None]


@pytest.mark.parametrize("num_pages", [0, 1, 2, 7, 30, 99, 10_000])
def test_the_longest_sequence_just_fits(num_pages):
    layout = plan_layout(specs(4, 64, full_every=2), context=4096, max_step_tokens=32)
    longest = layout.longest_sequence(num_pages, limit=4096)
    assert layout.peak_pages(longest) <= num_pages
    assert longest == 4096 or layout.peak_pages(longest + 1) > num_pages
