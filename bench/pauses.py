"""Measure how long a chat stream pauses while the same server does other work."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import numpy as np

from bench.client import Target, Timing
from bench.images import ask_about_a_picture
from bench.pictures import SMOL_VLM
from bench.pooling import EMBEDDERS, embed, mixed_passages
from bench.process import server_process

_STREAM_TOKENS = 4000
_NUM_PASSAGES = 1000
_NUM_PROMPTS = 8
_PASSAGES_PER_PROMPT = 15


async def measure(label: str, target: Target, work: Callable[[], Awaitable[object]]) -> None:
    timing = Timing(sent=time.perf_counter())
    fields = {"temperature": 1, "seed": 0}
    stream = asyncio.create_task(target.generate("Once", _STREAM_TOKENS, fields, timing))
    while not timing.arrivals and not stream.done():
        await asyncio.sleep(0.01)
    started_at = time.perf_counter()
    await work()
    if stream.done():
        raise RuntimeError("the stream ended before the work did")
    stream.cancel()
    ended_at = time.perf_counter()
    gaps = 1000 * np.diff([*timing.arrivals, ended_at])
    print(
        f"{label}, {ended_at - started_at:.1f} s: median gap {np.median(gaps):.0f} ms, "
        f"95th percentile {np.percentile(gaps, 95):.0f} ms, longest {gaps.max():.0f} ms"
    )


async def measure_all(url: str) -> None:
    target = Target("Tokenwell", f"{url}/generate_stream")
    passages = mixed_passages(_NUM_PASSAGES)

    async def send_prompts() -> None:
        for start in range(0, _NUM_PROMPTS * _PASSAGES_PER_PROMPT, _PASSAGES_PER_PROMPT):
            await target.generate("\n".join(passages[start : start + _PASSAGES_PER_PROMPT]), 1)

    await measure("Nothing else", target, lambda: asyncio.sleep(2))
    await measure("New prompts", target, send_prompts)
    await measure("1,000 passages", target, lambda: asyncio.to_thread(embed, url, passages))
    await measure("An image", target, lambda: asyncio.to_thread(ask_about_a_picture, url, 0))


def main() -> None:
    flags = ("--model-path", SMOL_VLM, "--more-models", EMBEDDERS[0], "--dtype", "int8")
    # Accepted drafts and delayed tokens arrive in bursts, whose gaps of zero would hide the others.
    no_bursts = ("--no-speculation", "--max-stream-delay", "0")
    with server_process("server", *flags, "--device", "cpu", *no_bursts) as server:
        asyncio.run(measure_all(server.url))


if __name__ == "__main__":
    main()
