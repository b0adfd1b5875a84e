"""What is measured. Each case runs one round against one server."""

import asyncio
import itertools
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import numpy as np

from bench import tasks
from bench.client import Target, Timing

Figures = dict[str, float]

# One token each in common vocabularies, so that a prompt of N words has about N tokens.
_WORDS = (
    "water stone river house light green small world night field story music table paper "
    "winter summer garden window mother father school market people animal forest morning "
    "city road bird tree book door hand rain wind fire ship king moon star food milk"
)


def prompt_of(words: int, rng: random.Random) -> str:
    """Distinct from its first words on, so that no cache can help."""
    return " ".join(rng.choices(_WORDS.split(), k=words))


async def throughput(clients: int, tokens: int, target: Target, rng: random.Random) -> Figures:
    prompts = [prompt_of(64, rng) for _ in range(clients)]
    start = time.perf_counter()
    timings = await asyncio.gather(*(target.generate(prompt, tokens) for prompt in prompts))
    seconds = time.perf_counter() - start
    gaps = np.concatenate([np.diff(timing.arrivals) for timing in timings]) * 1000
    return {
        "tokens/s": sum(timing.tokens for timing in timings) / seconds,
        "first token ms": 1000 * float(np.median([t.arrivals[0] - t.sent for t in timings])),
        "gap p50 ms": float(np.percentile(gaps, 50)),
        "gap p99 ms": float(np.percentile(gaps, 99)),
    }


async def prefill(target: Target, rng: random.Random) -> Figures:
    timing = await target.generate(prompt_of(512, rng), 1)
    return {"tokens/s": 512 / (timing.arrivals[0] - timing.sent)}


async def deep_decode(target: Target, rng: random.Random) -> Figures:
    timing = await target.generate(prompt_of(4096, rng), 64)
    return {"tokens/s": (timing.tokens - 1) / (timing.arrivals[-1] - timing.arrivals[0])}


async def follow_up(target: Target, rng: random.Random) -> Figures:
    """A history of 1,500 tokens is answered in 16, then sent again with a question of 10."""
    history = prompt_of(1500, rng)
    cold = await target.generate(history, 16)
    warm = await target.generate(f"{history}{cold.text} {prompt_of(10, rng)}", 1)
    cold_ms, warm_ms = (1000 * (t.arrivals[0] - t.sent) for t in (cold, warm))
    return {"times sooner": cold_ms / warm_ms, "cold ms": cold_ms, "follow-up ms": warm_ms}


async def pause(target: Target, rng: random.Random) -> Figures:
    """The longest gap in a live stream while 4,000 tokens arrive, beside their prefill alone."""
    alone = await target.generate(prompt_of(4000, rng), 1)
    live = Timing(time.perf_counter())
    stream = asyncio.create_task(target.generate(prompt_of(64, rng), 3000, live))
    while len(live.arrivals) < 4 and not stream.done():
        await asyncio.sleep(0.01)
    beside = await target.generate(prompt_of(4000, rng), 1)
    await asyncio.sleep(0.2)
    stream.cancel()
    longest = max(b - a for a, b in itertools.pairwise(live.arrivals))
    seconds = alone.arrivals[0] - alone.sent
    return {
        "prefill / pause": seconds / longest,
        "pause ms": 1000 * longest,
        "prefill alone ms": 1000 * seconds,
        "prefill beside it ms": 1000 * (beside.arrivals[0] - beside.sent),
    }


async def natural(
    messages: list[str], tokens: int, fields: dict[str, Any], target: Target, _: random.Random
) -> Figures:
    """One at a time, to their own end. The rate is that after the first token."""
    made = seconds = 0.0
    for message in messages:
        timing = await target.generate(tasks.chat(message), tokens, ignore_eos=False, **fields)
        made, seconds = made + timing.tokens - 1, seconds + timing.arrivals[-1] - timing.arrivals[0]
    return {"tokens/s": made / seconds, "tokens": made}


async def crowd(target: Target, _: random.Random) -> Figures:
    start = time.perf_counter()
    asked = (target.generate(tasks.chat(text), 64, ignore_eos=False) for text in tasks.QUESTIONS)
    tokens = sum(timing.tokens for timing in await asyncio.gather(*asked))
    return {"tokens/s": tokens / (time.perf_counter() - start)}


async def choices(target: Target, rng: random.Random) -> Figures:
    """Eight tokens of each of eight choices on a prompt of 1,000, beside one choice."""
    timings = [await target.generate(prompt_of(1000, rng), 8, n=n, temperature=1) for n in (1, 8)]
    one, eight = (1000 * (timing.arrivals[-1] - timing.sent) for timing in timings)
    return {"eight / one": eight / one, "one ms": one, "eight ms": eight}


async def arrivals(target: Target, rng: random.Random) -> Figures:
    """A live stream while eight prompts of 128 words arrive, and get 16 tokens each."""
    live = Timing(time.perf_counter())
    stream = asyncio.create_task(target.generate(prompt_of(64, rng), 3000, live))
    while len(live.arrivals) < 8 and not stream.done():
        await asyncio.sleep(0.01)
    start = time.perf_counter()
    await asyncio.gather(*(target.generate(prompt_of(128, rng), 16) for _ in range(8)))
    seconds = time.perf_counter() - start
    stream.cancel()
    gaps = 1000 * np.diff(live.arrivals)
    return {
        "pause ms": float(gaps.max()),
        "their tokens/s": 8 * (128 + 16) / seconds,
        "decode step ms": float(np.median(gaps[:7])),
    }


CASES: dict[str, Callable[[Target, random.Random], Awaitable[Figures]]] = {
    "1-client": partial(throughput, 1, 64),
    "16-clients": partial(throughput, 16, 64),
    "prefill": prefill,
    "deep-decode": deep_decode,
    "follow-up": follow_up,
    "pause": pause,
    "prose": partial(natural, tasks.QUESTIONS[:3], 96, {}),
    "prose-16": crowd,
    "edit": partial(natural, tasks.EDITS, 200, {}),
    "schema": partial(natural, tasks.RECORDS, 200, {"json_schema": tasks.SCHEMA}),
    "choices": choices,
    "arrivals": arrivals,
}
