"""Serve a model of GLM-4-Voice's shape on a GPU, and compare Tokenwell with a naive baseline.

The baseline runs transformers' `generate` in one thread for each request. Both systems run in this
process, one after the other, with GLM-4-Voice's own sampling settings.
"""

import random
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import plain
from bench.glm_shape import EMBEDDING_BYTES, temporary_checkpoint
from bench.gpu.machine import measure_bandwidth
from tests.oracles import load_reference
from worker import GenerateRequest, ModelWorker
from worker.loading.hardware import release_memory

_SAMPLING = {"temperature": 0.2, "top_p": 0.8}
_TARGET_SPEEDUP_BY_CLIENTS = {1: 3, 32: 30}
_SPEECH_TOKENS_PER_SECOND = 18.75
_PROMPT_TOKENS = 64
_ORDINARY_TOKEN_IDS = range(2, 256)  # The ids 0 and 1 are the padding and EOS tokens.


@dataclass(frozen=True)
class Result:
    """A result holds one system's speed at one number of clients."""

    system: str
    clients: int
    tokens: int
    rate: float  # This is the tokens per second of all streams together, prefill included.
    slowest: float  # This is the tokens per second of the slowest stream, after its first token.
    weight_bytes: int = 0


@dataclass(frozen=True)
class _System:
    """A system under test turns a prompt's token ids into a stream with one item for each token."""

    name: str
    stream: Callable[[list[int]], Iterable[object]]
    weight_bytes: int = 0


def measure(
    folder: Path,
    dtype: str,
    device: str,
    client_counts: list[int],
    prompt_tokens: int,
    new_tokens: int,
) -> list[Result]:
    """Return Tokenwell's result for each number of clients, followed by the baseline's results."""
    with ModelWorker(folder, dtype, device) as worker:
        for check in worker.info.checks:
            print(f"{dtype}: {check.name}: {'yes' if check.passed else 'NO'} ({check.detail})")

        def tokenwell_stream(input_ids: list[int]) -> Iterable[object]:
            body = {"input_ids": input_ids, "max_new_tokens": new_tokens, "ignore_eos": True}
            return worker.generate(GenerateRequest.parse({**body, **_SAMPLING}))

        tokenwell = _System("tokenwell", tokenwell_stream, worker.info.weight_bytes)
        results = _measure_system(tokenwell, client_counts, prompt_tokens)

    model = load_reference(str(folder), dtype, device)
    model.generation_config.update(do_sample=True, **_SAMPLING)
    baseline = _System("generate", lambda input_ids: plain.stream(model, input_ids, new_tokens))
    return results + _measure_system(baseline, client_counts, prompt_tokens)


def _measure_system(system: _System, client_counts: list[int], prompt_tokens: int) -> list[Result]:
    def token_arrival_times() -> list[float]:
        prompt = random.choices(_ORDINARY_TOKEN_IDS, k=prompt_tokens)
        return [time.perf_counter() for _ in system.stream(prompt)]

    token_arrival_times()  # The first request warms the system up.
    results = []
    for clients in client_counts:
        with ThreadPoolExecutor(clients) as pool:
            start = time.perf_counter()
            futures = [pool.submit(token_arrival_times) for _ in range(clients)]
        tokens = 0
        end = start
        decode_rates = []
        for future in futures:
            arrivals = future.result()
            tokens += len(arrivals)
            end = max(end, arrivals[-1])
            decode_rates.append((len(arrivals) - 1) / (arrivals[-1] - arrivals[0]))
        result = Result(
            system.name,
            clients,
            tokens,
            rate=tokens / (end - start),
            slowest=min(decode_rates),
            weight_bytes=system.weight_bytes,
        )
        results.append(result)
    return results


def print_results(dtype: str, results: list[Result], bandwidth: float) -> None:
    """Print the results of `measure`, with Tokenwell's next to the baseline's and the targets."""
    half = len(results) // 2
    for tokenwell, baseline in zip(results[:half], results[half:], strict=True):
        bytes_read_per_second = (tokenwell.weight_bytes - EMBEDDING_BYTES) * tokenwell.slowest
        print(
            f"{dtype}, {tokenwell.clients} clients: "
            f"{tokenwell.rate:.1f} against {baseline.rate:.1f} tokens/s, "
            f"{tokenwell.rate / baseline.rate:.1f}x "
            f"(target {_TARGET_SPEEDUP_BY_CLIENTS[tokenwell.clients]}x); "
            f"slowest stream {tokenwell.slowest:.1f} (speech needs {_SPEECH_TOKENS_PER_SECOND}); "
            f"weights read at {bytes_read_per_second / bandwidth:.0%} "
            f"of {bandwidth / 1e9:.0f} GB/s",
            flush=True,
        )


def compare(root: str, dtypes: list[str], device: str, new_tokens: int) -> None:
    """Write the checkpoint under `root`, and print the results of each type as they come."""
    bandwidth = measure_bandwidth(device)
    with temporary_checkpoint(root) as folder:
        for dtype in dtypes:
            release_memory()
            client_counts = list(_TARGET_SPEEDUP_BY_CLIENTS)
            results = measure(folder, dtype, device, client_counts, _PROMPT_TOKENS, new_tokens)
            print_results(dtype, results, bandwidth)
