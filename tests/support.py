"""Tiny models, and a real server that tests can reach into."""

import contextlib
import copy
import json
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import httpx
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from bench.local import local_server
from tests.old_code import recipes
from worker import GenerateRequest
from worker.engine.pages import PAGE_TOKENS, pages_for

ROOT = Path(__file__).parent.parent
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"
PATIENCE = 60  # seconds; only a failing test waits this long
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}


def save_tiny(folder, kind, real_tokenizer=False, **values):
    """A random built-in model, with weights large enough that every part of it matters."""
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


def engine_of(worker):
    return worker.door._engine


def intake_of(worker):
    return worker.door._intake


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
    """Greedy unless `fields` say otherwise."""
    key = "prompt" if isinstance(prompt, str) else "input_ids"
    body = {key: prompt, "max_new_tokens": count, "temperature": 0, "ignore_eos": True, **fields}
    return worker.generate(GenerateRequest.parse(body))


def ids_of(events):
    return [event.token_id for event in events]


def staggered(worker, prompts, counts, **fields):
    """Each request joins two steps after the one before it."""
    tap, streams = Tap(worker), []
    tap.hold()
    for prompt, count in zip(prompts, counts, strict=True):
        streams.append(start(worker, prompt, count, **fields))
        tap.allow(2)
    tap.reset()
    results = [list(stream) for stream in streams]
    assert tap.widest > 1
    return results


def run_with_preemption(load, like, prompts, count):
    """Ids from a copy of the worker `like` whose cache barely holds the longest sequence."""
    info = like.info
    lengths = [len(intake_of(like).encode(p) if isinstance(p, str) else p) for p in prompts]
    needed = max(pages_for(max(lengths) + count), sum(map(pages_for, lengths)))
    page_bytes = info.cache_bytes // engine_of(like)._scheduler.pool.size
    kernels = info.kernels
    worker = load(
        info.model,
        kernels=kernels,
        runner=info.runner,
        kv_cache_size=needed * page_bytes,
        max_model_len=min(info.context_length, needed * PAGE_TOKENS),
    )
    preemptions, tap = [], Tap(worker)
    engine_of(worker).observer.preempted = lambda: preemptions.append(1)
    tap.hold()
    streams = [start(worker, prompt, count) for prompt in prompts]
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
    """Sits between the engine and its runner, to hold steps, break them or dictate their tokens."""

    def __init__(self, worker):
        self._worker = worker
        self._runner = engine_of(worker).runner
        self.traits, self.forget = self._runner.traits, self._runner.forget
        self.reusable = self._runner.reusable
        self.steps = self.widest = 0
        self.reset()
        engine_of(worker).runner = self

    def reset(self):
        self.before = lambda chunks: None
        self.after = lambda chunk, logits: None
        self.release()

    def release(self):
        self._limit = float("inf")

    def hold(self):
        self._limit = self.steps

    def allow(self, steps, wait=True):
        self._limit += steps
        wait_for(lambda: self.steps == self._limit or not wait)

    def say(self, text_or_ids):
        """Every sequence from now on generates this, and then the end-of-text token."""
        codec, starts = intake_of(self._worker).codec, {}
        ids = codec.encode(text_or_ids, False) if isinstance(text_or_ids, str) else text_or_ids
        script = [*ids, codec.tokenizer.eos_token_id]

        def dictate(chunk, logits):
            at = chunk.end - starts.setdefault(chunk.sequence, chunk.end)
            logits[script[min(at, len(script) - 1)]] = 1000

        self.after = dictate

    def run(self, chunks, scorer):
        wait_for(lambda: self.steps < self._limit)
        try:
            self.widest = max(self.widest, len(chunks))
            self.before(chunks)
            rows = self._runner.run(chunks, scorer)
            for chunk, logits in zip([c for c in chunks if c.samples], rows, strict=True):
                self.after(chunk, logits)
            return rows
        finally:
            self.steps += 1


class Live:
    def __init__(self, worker, server, url):
        self.server, self.url, self.port = server, url, httpx.URL(url).port
        self.worker = worker
        self.tap = Tap(self.worker)
        self.client = httpx.Client(base_url=self.url, timeout=PATIENCE, trust_env=False)

    def post(self, path, **body):
        return self.client.post(path, content=json.dumps(body))

    def lines(self, **body):
        response = self.post("/generate_stream", **body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.iter_lines()]

    def text(self, **body):
        return "".join(line["text"] for line in self.lines(**body))

    def load(self):
        return engine_of(self.worker).load()

    def wait_until_idle(self):
        def idle():
            load = self.load()
            return not (load.running or load.waiting or load.cache_usage)

        wait_for(lambda: idle() and not self.server.state.open_requests)


@contextlib.contextmanager
def serving(path, **flags):
    with local_server(path, **flags) as (worker, server, url):
        live = Live(worker, server, url)
        try:
            yield live
        finally:
            live.tap.reset()
            live.client.close()


def connect(server, path, body):
    data = json.dumps(body).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), PATIENCE)
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
    connection.sendall(head.encode() + data)
    return connection


def command(*arguments):
    return [sys.executable, "-m", "server", *map(str, arguments)]


@contextlib.contextmanager
def process(arguments):
    """A server in a process of its own, and the URL that it prints."""
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as child:
        try:
            ready = next(
                filter(None, (re.search(r"ready at (\S+)", line) for line in child.stdout))
            )
            yield child, ready[1]
        finally:
            child.terminate()
            try:
                child.wait(PATIENCE)
            finally:
                child.kill()


def give_own_code(folder, source, **values):
    """Serve a saved model by the class `Own` of this source."""
    (folder / "own.py").write_text(source)
    config = json.loads((folder / "config.json").read_text())
    config |= {**values, "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (folder / "config.json").write_text(json.dumps(config))
    return config
