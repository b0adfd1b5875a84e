"""How far a server's memory grows under a full batch of long requests, beside its budget."""

import argparse
import asyncio
import json
import random
import tempfile

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from bench.client import post_lines
from bench.process import Usage, started
from worker.options import DEFAULT_MODEL


def save_cache_heavy_model(folder: str, layers: int) -> None:
    """4 kB of cache for each token and layer, and hardly any weights."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 128}
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": layers}
    torch.manual_seed(0)
    config = LlamaConfig(vocab_size=512, initializer_range=0.15, **sizes, **heads)
    LlamaForCausalLM(config).save_pretrained(folder)
    AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(folder)


def growth(model: str, flags: list[str], requests: int, prompt: int, new: int) -> int:
    """Peak bytes beyond the idle process."""

    async def one(url: str, rng: random.Random) -> None:
        body = {"input_ids": rng.choices(range(512), k=prompt), "max_new_tokens": new}
        data = json.dumps({**body, "ignore_eos": True}).encode()
        lines = [line async for line in post_lines(f"{url}/generate_stream", data)]
        if len(lines) != new:
            raise RuntimeError(f"a request failed: {lines[-1]!r}")

    async def batch(url: str) -> None:
        await asyncio.gather(*(one(url, random.Random(seed)) for seed in range(requests)))

    with started("server", "--model-path", model, *flags) as (url, pid), Usage(pid) as usage:
        asyncio.run(batch(url))
    print(f"{' '.join(flags)}: grew {usage.growth / 1e6:.0f} MB, in {usage.seconds:.1f} CPU s")
    return usage.growth


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        save_cache_heavy_model(folder, layers=32)
        for runner in (["fused"], ["fused", "--kernels", "torch"], ["generic"]):
            flags = ["--runner", *runner, "--max-memory", "1GB", "--kv-cache-size", "800MB"]
            for requests, prompt, new in ((36, 200, 30), (8, 1900, 30)):
                if growth(folder, flags, requests, prompt, new) > 1e9:
                    raise SystemExit("That is beyond the budget.")


if __name__ == "__main__":
    main()
