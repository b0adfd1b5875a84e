"""Prefix reuse on the generic runner."""

import errno

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench.shrink import save_shrunk
from tests.old_code import recipes
from tests.support import Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from worker import GenerationError

PROMPT = np.random.RandomState(0).randint(3, 380, 150).tolist()


def cached(events):
    return events[-1].usage.cached_tokens


@pytest.mark.parametrize(
    "kind", ["llama", "gemma2", "qwen3_5_text", "jamba", "mamba", "lfm2", "bamba"]
)
@pytest.mark.slow
def test_the_next_turn_starts_from_the_last(load, tmp_path, kind):
    save_shrunk(kind, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path)
    worker = load(tmp_path, runner="generic")
    assert worker.info.prefix_reuse
    reply = ids_of(start(worker, PROMPT, 6))
    tap, computed = Tap(worker), []
    tap.before = lambda chunks: computed.append(chunks[0].size)
    # With the reply as it was made, and with its start written another way.
    for history, least in (([*PROMPT, *reply], 155), (PROMPT[:-3], 142), (PROMPT[:-3], 142)):
        computed.clear()
        events = list(start(worker, [*history, 7, 8, 9], 6))
        assert ids_of(events) == reference_ids(model, [*history, 7, 8, 9], 6)
        assert cached(events) >= least
        assert sum(computed) == len(history) + 3 - cached(events) + 5


@pytest.mark.parametrize("name", ["baichuan", "alibi", "chatglm3", "unbatchable"])
def test_old_code_takes_chunks_and_prefixes(load, old_checkpoint, name):
    worker = load(old_checkpoint(name), runner="generic", max_step_tokens=9)
    recorded = recipes.recorded()[name]
    prompt, output = recorded["prompts"][2], recorded["outputs"][2]
    list(start(worker, [*prompt[:-5], 3, 4], 2))
    events = list(start(worker, prompt, len(output)))
    assert ids_of(events) == output
    assert cached(events) == len(prompt) - 5


def test_kept_caches_make_way_for_live_ones(load, tmp_path):
    folder, model = save_tiny(tmp_path, "llama")
    worker = load(folder, runner="generic", kv_cache_size=512 * 400)
    runner, tap, peak = worker.engine.runner, Tap(worker), []
    tap.after = lambda chunk, _: peak.append(runner.prefix_cache.snapshots.nbytes + 512 * chunk.end)
    prompts = [[i, *PROMPT[:99]] for i in range(5)]
    firsts = [cached(list(start(worker, prompt, 2))) for prompt in [*prompts, *prompts[::-1]]]
    assert firsts == [0] * 5 + [99, 99, 0, 0, 0]
    assert ids_of(start(worker, PROMPT * 2, 4)) == reference_ids(model, PROMPT * 2, 4)
    assert max(peak) <= worker.info.cache_bytes


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_shared_prompt_is_computed_once_though_its_sharers_fill_the_cache(load, tmp_path, kind):
    save_shrunk(kind, tmp_path)
    plain = load(tmp_path, runner="generic", max_model_len=192, kv_cache_size=1 << 24)
    expected = ids_of(start(plain, [*PROMPT, 9], 6))
    rows = plain.engine.runner.capacity.footprint.cache_bytes(9, 192)
    worker = load(
        tmp_path, runner="generic", max_model_len=192, kv_cache_size=rows, max_step_tokens=32
    )
    calls, tap, forwards, steps = worker.engine.runner.forward, Tap(worker), [], []
    step = calls.step
    calls.step = lambda ids, new, *rest: forwards.append(new * (new > 1)) or step(ids, new, *rest)
    tap.computed = lambda _: steps.append(sum(forwards) - sum(steps))
    tap.hold()
    streams = [start(worker, [*PROMPT, last], 6) for last in range(12)]
    tap.release()
    assert [ids_of(stream) for stream in streams][9] == expected
    assert tap.widest < len(streams)
    assert max(steps) <= 32
    # A recurrent state cannot be cut back, so those that come after its eviction compute it anew.
    assert sum(steps) < len(PROMPT) * (1.2 if kind == "llama" else 3)


def test_a_cache_with_nan_is_not_kept(load, tmp_path):
    folder, model = save_tiny(tmp_path, "llama")
    expected = reference_ids(model, PROMPT[:30], 5)
    model.model.embed_tokens.weight.data[0] = torch.nan
    model.save_pretrained(folder)
    worker = load(folder, runner="generic")
    with pytest.raises(GenerationError, match="NaN"):
        list(start(worker, [*PROMPT[:20], 0, 5], 1))
    assert ids_of(start(worker, PROMPT[:30], 5)) == expected


# Each is far too slight for a tolerance to show.
SLIGHT = {
    "drops its state": "if cache is not None and cache.get_seq_length():\n"
    "            leak = cache.state * 1e-9 if input_ids.shape[1] == 1 else 0",
    "changes the logits before it": "if cache is not None and cache.get_seq_length():\n"
    "            leak = (input_ids[:, -1:, None] % 7) * torch.linspace(-0.01, 0.01, 384)",
}


@pytest.mark.parametrize("fault", SLIGHT)
def test_a_narrow_type_does_not_hide_a_faulty_chunk(load, tmp_path, fault):
    folder, _ = save_tiny(tmp_path, "llama")
    give_own_code(
        folder,
        "import torch\nfrom transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    def __call__(self, input_ids, cache=None, **inputs):\n"
        "        leak = 0\n"
        f"        {SLIGHT[fault]}\n"
        "        output = super().__call__(input_ids=input_ids, cache=cache, **inputs)\n"
        "        output.logits = output.logits + leak\n"
        "        output.cache.state = torch.ones(len(input_ids), 1, 1)\n"
        "        return output\n",
    )
    [failed] = [c for c in load(folder, "int4", runner="generic").info.checks if not c.passed]
    assert failed.name == "chunked = own forward"
    assert fault in failed.detail


def test_no_memory_for_a_copy_harms_nobody(load, small_llama, monkeypatch):
    def refuse(_):
        raise OSError(errno.ENOMEM, "Cannot allocate memory")

    worker = load(small_llama, runner="generic")
    monkeypatch.setattr(worker.engine.runner.live, "copy_of", refuse)
    assert [cached(list(start(worker, PROMPT, 2))) for _ in range(2)] == [0, 0]
