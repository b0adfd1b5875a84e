"""Check that a server keeps to its memory budget under a full batch of long requests."""

import argparse
import asyncio
import json
import random
import tempfile

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from bench.client import post_lines
from bench.process import ResourceMonitor, server_process
from worker.options import DEFAULT_MODEL

_VOCAB_SIZE = 512
_NEW_TOKENS = 30
_BUDGET_BYTES = 1e9
_BUDGET_FLAGS = ["--max-memory", "1GB", "--kv-cache-size", "800MB"]
_RUNNER_FLAGS = (
    ["--runner", "fused"],
    ["--runner", "fused", "--kernels", "torch"],
    ["--runner", "generic"],
)
# Each workload is a number of concurrent requests, and the length of their prompts.
_WORKLOADS = ((36, 200), (8, 1900))


def save_cache_heavy_model(folder: str, layers: int) -> None:
    """Save a model that has hardly any weights, but 4 kB of KV cache for each token and layer."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=_VOCAB_SIZE,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=128,
        initializer_range=0.15,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


def measure_memory_growth(
    model: str, flags: list[str], requests: int, prompt: int, new: int
) -> int:
    """Return the peak bytes that a server uses for concurrent requests, above its idle memory.

    Each request has `prompt` random tokens, and generates `new` more.
    """

    async def send_request(url: str, seed: int) -> None:
        input_ids = random.Random(seed).choices(range(_VOCAB_SIZE), k=prompt)
        body = json.dumps({"input_ids": input_ids, "max_new_tokens": new, "ignore_eos": True})
        lines = [line async for line in post_lines(f"{url}/generate_stream", body.encode())]
        if len(lines) != new:
            raise RuntimeError(f"a request failed: {lines[-1]!r}")

    async def send_all(url: str) -> None:
        await asyncio.gather(*(send_request(url, seed) for seed in range(requests)))

    with (
        server_process("server", "--model-path", model, *flags) as server,
        ResourceMonitor(server.pid) as monitor,
    ):
        asyncio.run(send_all(server.url))
    megabytes = monitor.peak_growth_bytes / 1e6
    print(f"{' '.join(flags)}: grew {megabytes:.0f} MB, in {monitor.cpu_seconds:.1f} CPU s")
    return monitor.peak_growth_bytes


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_cache_heavy_model(folder, layers=32)
        for runner_flags in _RUNNER_FLAGS:
            flags = runner_flags + _BUDGET_FLAGS
            for requests, prompt_tokens in _WORKLOADS:
                if (
                    measure_memory_growth(folder, flags, requests, prompt_tokens, _NEW_TOKENS)
                    > _BUDGET_BYTES
                ):
                    raise SystemExit("That is beyond the budget.")


if __name__ == "__main__":
    main()
