"""These are the benchmark cases of `bench.compare`. Each runs one round against one server."""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import islice

import numpy as np

from bench import tasks
from bench.client import Target, Timing

# A case returns its measurements by name. The first one is the headline figure.
Figures = dict[str, float]
Case = Callable[[Target, random.Random], Awaitable[Figures]]

# Each word is one token in common vocabularies, so a prompt of N words has about N tokens.
_WORDS = (
    "water stone river house light green small world night field story music table paper "
    "winter summer garden window mother father school market people animal forest morning "
    "city road bird tree book door hand rain wind fire ship king moon star food milk"
)
_MS_PER_SECOND = 1000
_SHORT_PROMPT_WORDS = 64
_BACKGROUND_TOKENS = 3000  # A background stream is long enough to outlast any case.


def random_prompt(word_count: int, rng: random.Random) -> str:
    """Return random words. Such prompts differ from the start, so no prefix cache can help."""
    return " ".join(rng.choices(_WORDS.split(), k=word_count))


async def throughput(
    target: Target, rng: random.Random, *, clients: int, new_tokens: int
) -> Figures:
    """Measure the throughput and the latencies of clients that all start at the same time."""
    prompts = [random_prompt(_SHORT_PROMPT_WORDS, rng) for _ in range(clients)]
    start = time.perf_counter()
    timings = await asyncio.gather(*(target.generate(prompt, new_tokens) for prompt in prompts))
    seconds = time.perf_counter() - start
    first_token_seconds = [timing.time_to_first_token for timing in timings]
    gaps_ms = np.concatenate([_gaps_ms(timing) for timing in timings])
    return {
        "tokens/s": sum(timing.tokens for timing in timings) / seconds,
        "first token ms": _MS_PER_SECOND * float(np.median(first_token_seconds)),
        "gap p50 ms": float(np.percentile(gaps_ms, 50)),
        "gap p99 ms": float(np.percentile(gaps_ms, 99)),
    }


async def prefill(target: Target, rng: random.Random) -> Figures:
    """Measure how fast one prompt is processed."""
    prompt_words = 512
    timing = await target.generate(random_prompt(prompt_words, rng), max_tokens=1)
    return {"tokens/s": prompt_words / timing.time_to_first_token}


async def deep_decode(target: Target, rng: random.Random) -> Figures:
    """Measure the decode speed after a long prompt, most of which later rounds find cached."""
    prompt = f"{random_prompt(4080, random.Random(0))} {random_prompt(16, rng)}"
    timing = await target.generate(prompt, max_tokens=64)
    return {"tokens/s": (timing.tokens - 1) / timing.decode_seconds}


async def follow_up(target: Target, rng: random.Random) -> Figures:
    """Measure the time to first token of a long prompt, and of a follow-up that can reuse it."""
    history = random_prompt(1500, rng)
    cold = await target.generate(history, max_tokens=16)
    question = random_prompt(10, rng)
    warm = await target.generate(f"{history}{cold.text} {question}", max_tokens=1)
    return {
        "times sooner": cold.time_to_first_token / warm.time_to_first_token,
        "cold ms": _MS_PER_SECOND * cold.time_to_first_token,
        "follow-up ms": _MS_PER_SECOND * warm.time_to_first_token,
    }


async def pause(target: Target, rng: random.Random) -> Figures:
    """Measure the longest pause in a running stream while a long prompt is prefilled."""
    prompt_words = 4000
    alone = await target.generate(random_prompt(prompt_words, rng), max_tokens=1)
    stream, stream_timing = await _start_background_stream(target, rng, warm_up_tokens=4)
    beside_stream = await target.generate(random_prompt(prompt_words, rng), max_tokens=1)
    await asyncio.sleep(0.2)  # The stream's next token has to arrive for the pause to end.
    stream.cancel()
    pause_ms = max(_gaps_ms(stream_timing))
    alone_ms = _MS_PER_SECOND * alone.time_to_first_token
    return {
        "prefill / pause": alone_ms / pause_ms,
        "pause ms": pause_ms,
        "prefill alone ms": alone_ms,
        "prefill beside it ms": _MS_PER_SECOND * beside_stream.time_to_first_token,
    }


async def sequential_chats(
    target: Target, _: random.Random, *, messages: list[str], max_tokens: int, **fields: object
) -> Figures:
    """Measure the decode speed of realistic requests, which run one at a time and may end early."""
    decoded_tokens = 0
    decode_seconds = 0.0
    for message in messages:
        timing = await target.chat(message, max_tokens, fields)
        decoded_tokens += timing.tokens - 1
        decode_seconds += timing.decode_seconds
    return {"tokens/s": decoded_tokens / decode_seconds, "tokens": decoded_tokens}


async def prose(target: Target, rng: random.Random) -> Figures:
    """Measure the decode speed on questions that the server has not been asked in this run."""
    questions = list(islice(target.unasked, 3))
    return await sequential_chats(target, rng, messages=questions, max_tokens=96)


async def concurrent_chats(target: Target, _: random.Random) -> Figures:
    """Measure the throughput of realistic requests that all start at once, prefill included."""
    start = time.perf_counter()
    requests = []
    for question in islice(target.unasked, 16):
        requests.append(target.chat(question, max_tokens=64, fields={}))
    timings = await asyncio.gather(*requests)
    tokens = sum(timing.tokens for timing in timings)
    return {"tokens/s": tokens / (time.perf_counter() - start)}


async def choices(target: Target, rng: random.Random) -> Figures:
    """Compare the time of a request that has `n: 8` with that of one that has `n: 1`."""

    async def request_ms(n: int) -> float:
        prompt = random_prompt(1000, rng)
        timing = await target.generate(prompt, max_tokens=8, fields={"n": n, "temperature": 1})
        return _MS_PER_SECOND * (timing.arrivals[-1] - timing.sent)

    one_ms = await request_ms(1)
    eight_ms = await request_ms(8)
    return {"eight / one": eight_ms / one_ms, "one ms": one_ms, "eight ms": eight_ms}


async def arrivals(target: Target, rng: random.Random) -> Figures:
    """Measure the longest pause in a running stream while several short requests arrive."""
    request_count = 8
    prompt_words = 128
    new_tokens = 16
    warm_up_tokens = 8
    stream, stream_timing = await _start_background_stream(target, rng, warm_up_tokens)
    start = time.perf_counter()
    prompts = [random_prompt(prompt_words, rng) for _ in range(request_count)]
    await asyncio.gather(*(target.generate(prompt, new_tokens) for prompt in prompts))
    seconds = time.perf_counter() - start
    stream.cancel()
    gaps_ms = _gaps_ms(stream_timing)
    return {
        "pause ms": max(gaps_ms),
        "their tokens/s": request_count * (prompt_words + new_tokens) / seconds,
        "decode step ms": float(np.mean(gaps_ms[: warm_up_tokens - 1])),
    }


async def _start_background_stream(
    target: Target, rng: random.Random, warm_up_tokens: int
) -> tuple[asyncio.Task[Timing], Timing]:
    """Start a long stream and wait for its first tokens. Return its task and its growing timing."""
    timing = Timing(sent=time.perf_counter())
    prompt = random_prompt(_SHORT_PROMPT_WORDS, rng)
    stream = asyncio.create_task(target.generate(prompt, _BACKGROUND_TOKENS, timing=timing))
    while len(timing.arrivals) < warm_up_tokens and not stream.done():
        await asyncio.sleep(0.01)
    return stream, timing


def _gaps_ms(timing: Timing) -> list[float]:
    """Return a stream's inter-token latencies."""
    return list((_MS_PER_SECOND * np.diff(timing.arrivals)).tolist())


CASES: dict[str, Case] = {
    "1-client": partial(throughput, clients=1, new_tokens=64),
    "16-clients": partial(throughput, clients=16, new_tokens=64),
    "prefill": prefill,
    "deep-decode": deep_decode,
    "follow-up": follow_up,
    "pause": pause,
    "prose": prose,
    "prose-16": concurrent_chats,
    "edit": partial(sequential_chats, messages=tasks.EDITS, max_tokens=200),
    "schema": partial(
        sequential_chats, messages=tasks.EXTRACTIONS, max_tokens=200, json_schema=tasks.SCHEMA
    ),
    "choices": choices,
    "arrivals": arrivals,
}
