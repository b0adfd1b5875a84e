"""The start-up checks pass a good model, and send a faulty one down a path that is right."""

import json

import pytest

from tests.support import GPT2, SMOL, Tap, give_own_code, ids_of, reference_ids, save_tiny, start
from worker.model.hf_forward import HfForward


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "float16", "bfloat16", "int8"])
@pytest.mark.parametrize(("path", "runner"), [(SMOL, "fused"), (SMOL, "generic"), (GPT2, "fused")])
@pytest.mark.sweep(every=10)
def test_good_models_pass_every_check(load, path, runner, dtype):
    info = load(path, dtype, runner=runner).info
    assert failed_checks(info) == []
    assert info.batching


def failed_checks(info):
    return [check.name for check in info.checks if not check.passed]


# Each line goes into the model's forward, and is keyed by the check that must catch it.
PLANTED_FAULTS = {
    # The cache is read back with its values negated.
    "cached": "if cache is not None and cache.get_seq_length(): cache.layers[0].values.mul_(-1)",
    "batched": "if len(input_ids) > 1: attention_mask = None",
    # This fault depends on the real weights, so only a forward with them shows it.
    "fused": "if self.model.norm.weight.std() > 0.125: self.model.norm.variance_epsilon = 30.0",
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int4"])
@pytest.mark.parametrize("fault", PLANTED_FAULTS)
def test_planted_faults_fall_back_to_a_right_path(load, tmp_path, caplog, fault, dtype):
    folder, reference = save_tiny(tmp_path, "llama")
    give_own_code(
        folder,
        "from transformers import LlamaForCausalLM\n"
        "class Own(LlamaForCausalLM):\n"
        "    def forward(self, input_ids, attention_mask=None, position_ids=None,\n"
        "                cache=None, **kw):\n"
        f"        {PLANTED_FAULTS[fault]}\n"
        "        kw.update(position_ids=position_ids, cache=cache)\n"
        "        return super().forward(input_ids, attention_mask, **kw)\n",
    )
    worker = load(folder, dtype, runner="auto" if fault == "fused" else "generic")
    assert [name.split()[0] for name in failed_checks(worker.info)] == [fault]
    assert (worker.info.runner, worker.info.batching) == ("generic", fault == "fused")
    assert fault in caplog.text + worker.info.runner_reason
    if dtype == "float32":
        reference.model.norm.variance_epsilon = 30.0 if fault == "fused" else 1e-6
        prompts = [[5, 6, 7], list(range(20, 40))]
        streams = [start(worker, prompt, 10) for prompt in prompts]
        for prompt, stream in zip(prompts, streams, strict=True):
            assert ids_of(stream) == reference_ids(reference, prompt, 10)
    assert len(load(folder, dtype, startup_checks=False).info.checks) == 1


def test_a_lossy_tokenizer_only_warns(load, tmp_path, caplog):
    folder, _ = save_tiny(tmp_path, "llama")
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(
        json.dumps({**tokenizer, "normalizer": {"type": "Lowercase"}})
    )
    assert failed_checks(load(folder).info) == ["tokenizer round trip"]
    assert "plain text back" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int4", "bfloat16"])
@pytest.mark.parametrize("dropped_input", ["position_ids", "attention_mask"])
@pytest.mark.sweep(every=4)
def test_narrow_types_still_show_a_batching_fault_in_real_weights(
    load, monkeypatch, dropped_input, dtype
):
    make_inputs = HfForward._inputs

    def make_faulty_inputs(*args, **kwargs):
        return {**make_inputs(*args, **kwargs), dropped_input: None}

    monkeypatch.setattr(HfForward, "_inputs", make_faulty_inputs)
    assert not load(SMOL, dtype, runner="generic").info.batching


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_without_start_up_checks_a_prefill_still_runs_in_chunks(load, small_llama, runner):
    worker = load(small_llama, runner=runner, startup_checks=False, max_step_tokens=32)
    tap = Tap(worker)
    sizes = []
    tap.before = lambda chunks: sizes.append(chunks[0].size)
    list(start(worker, [7] * 100, 1))
    assert sizes == [32, 32, 32, 4]
