"""This module makes tiny models, and drives a worker. Nothing here needs the server."""

import copy
import json
import time
from dataclasses import replace
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from tests.old_code import recipes
from worker import GenerateRequest
from worker.engine.speculative.ngram_cache import NgramCache
from worker.kv_cache.spec import KVCacheLayout

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PATIENCE = 60  # Only a failing test waits this many seconds.

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def save_tiny(folder, kind, real_tokenizer=False, **values):
    """Save a random built-in model, with weights large enough that every part of it matters."""
    folder.mkdir(exist_ok=True)
    if real_tokenizer:
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    else:
        recipes.write_tokenizer_json(folder)
        (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "TokenizersBackend"}')
    sizes = {**_SIZES, "vocab_size": 49152 + 64 if real_tokenizer else 384, **values}
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **tokens, **copy.deepcopy(sizes))
    model = AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    return folder, model


def input_processor_of(worker):
    return worker.client._input_processor


def reference_ids(model, prompt, count):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=-1,
    )
    return output[0, len(prompt) :].tolist()


def start(worker, prompt, count, **fields):
    """Start a request for exactly `count` tokens. It is greedy, unless `fields` say otherwise."""
    key = "prompt" if isinstance(prompt, str) else "input_ids"
    body = {key: prompt, "max_new_tokens": count, "temperature": 0, "ignore_eos": True, **fields}
    return worker.generate(GenerateRequest.parse(body))


def ids_of(events):
    return [event.token_id for event in events]


def staggered(worker, prompts, counts, **fields):
    """Run the prompts in one batch, which each joins two steps after the one before it."""
    tap, streams = Tap(worker), []
    tap.hold()
    for prompt, count in zip(prompts, counts, strict=True):
        streams.append(start(worker, prompt, count, **fields))
        tap.allow(2)
    tap.reset()
    results = [list(stream) for stream in streams]
    assert tap.widest > 1
    return results


def run_with_preemption(worker, prompts, count):
    """Return the ids that the prompts get while the cache has barely room for the longest.

    The worker's cache stays that small afterwards.
    """
    lengths = []
    for prompt in prompts:
        ids = input_processor_of(worker).encode(prompt) if isinstance(prompt, str) else prompt
        lengths.append(len(ids))
    layout = worker.engine.runner.traits.cache_layout or KVCacheLayout()
    num_pages = max(layout.peak_pages(max(lengths) + count), sum(map(layout.peak_pages, lengths)))
    preemptions = []
    worker.engine.stat_logger.preempted = lambda: preemptions.append(1)
    tap = Tap(worker)
    tap.wait_until_idle()
    worker.engine.scheduler.cache = worker.engine._make_cache_manager(num_pages)

    tap.hold()
    streams = [start(worker, prompt, count, cache_salt="preempted") for prompt in prompts]
    tap.reset()
    results = [ids_of(stream) for stream in streams]
    assert preemptions
    return results


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.002)


class Tap:
    """It sits between the engine and its runner, to hold steps, break them or dictate tokens.

    `before` and `computed` are called with each step's chunks. `after` is called with each row of
    logits that is sampled from, and a chunk that ends at that row.
    """

    def __init__(self, worker):
        self._worker = worker
        self.runner = worker.engine.runner
        self.traits = self.runner.traits
        self.forget = self.runner.forget
        self.lookup_prefix = self.runner.lookup_prefix
        self.copy_page = self.runner.copy_page
        self.copy_state = self.runner.copy_state
        self.commit_drafts = self.runner.commit_drafts
        self.steps = 0
        self.widest = 0
        self._num_entered = 0
        self.reset()
        worker.engine.runner = self

    def reset(self):
        self.before = self.computed = lambda chunks: None
        self.after = None
        self.release()

    def release(self):
        self._limit = float("inf")

    def hold(self):
        # A test that counts steps must not get drafts from the replies of earlier tests.
        self._worker.engine._ngram_cache = NgramCache()
        self._limit = self.steps

    def allow(self, steps, wait=True):
        self._limit += steps
        if wait:
            wait_for(lambda: self.steps == self._limit or self._is_idle())

    def _is_idle(self):
        stats = self._worker.engine.stats()
        return not (stats.running or stats.waiting or stats.step_seconds)

    def wait_until_idle(self):
        wait_for(self._is_idle)

    def wait_until_held(self):
        """Wait for the next step to start, so that the last one has also sampled its tokens."""
        wait_for(lambda: self._num_entered > self._limit)

    def say(self, text_or_ids):
        """Make every sequence from now on generate this, and then the end-of-text token."""
        tokenizer = input_processor_of(self._worker).tokenizer
        ids = tokenizer.encode(text_or_ids, False) if isinstance(text_or_ids, str) else text_or_ids
        script = [*ids, tokenizer.hf_tokenizer.eos_token_id]
        first_positions = {}

        def dictate(chunk, logits):
            index = chunk.end - first_positions.setdefault(chunk.sequence, chunk.end)
            logits[script[min(index, len(script) - 1)]] = 1000

        self.after = dictate

    def run(self, batch):
        self._num_entered += 1
        wait_for(lambda: self.steps < self._limit)
        try:
            self.widest = max(self.widest, len(batch.chunks))
            self.before(batch.chunks)
            output = self.runner.run(batch)
            self.computed(batch.chunks)
            return replace(output, logits=_TappedLogits(output.logits, batch.chunks, self.after))
        finally:
            self.steps += 1


class _TappedLogits:
    def __init__(self, logits, chunks, after):
        self.numpy = logits.numpy
        self._logits = logits
        self._after = after
        self._chunk_by_row = []
        for chunk in chunks:
            for size in range(chunk.size - chunk.num_logits + 1, chunk.size + 1):
                self._chunk_by_row.append(replace(chunk, token_ids=chunk.token_ids[:size]))

    def sample(self, rows, metadata):
        if self._after:
            for row in rows:
                self._after(self._chunk_by_row[row], self.numpy()[row])
        return self._logits.sample(rows, metadata)


def give_own_code(folder, source, **values):
    """Serve a saved model by the class `Own` of this source."""
    (folder / "own.py").write_text(source)
    config = json.loads((folder / "config.json").read_text())
    config |= {**values, "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    return config
