"""Measure the KV cache that one sequence holds at eight times a model's sliding window.

The model has the layers, the window and the KV heads of Gemma 3 1B. Its weights are random and its
other sizes are tiny, since they do not change the cache.
"""

import random
import tempfile

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from worker import GenerateRequest, ModelWorker
from worker.engine.stats import StatLogger
from worker.options import DEFAULT_MODEL, format_size

WINDOW = 512
LENGTH = 8 * WINDOW
_NEW_TOKENS = 16
_PROMPT_VOCAB_SIZE = 1000


class _UsageRecorder(StatLogger):
    """It records the share of the cache that is held as each token is emitted."""

    def __init__(self, worker: ModelWorker) -> None:
        self.usages: list[float] = []
        self._worker = worker

    def token(self, seconds: float, first: bool) -> None:
        self.usages.append(self._worker.engine.stats().cache_usage)


def save_model(folder: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.for_model(
        "gemma3_text",
        num_hidden_layers=26,
        sliding_window=WINDOW,
        num_key_value_heads=1,
        head_dim=256,
        num_attention_heads=1,
        hidden_size=64,
        intermediate_size=64,
        vocab_size=len(tokenizer),
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def held_bytes(worker: ModelWorker) -> int:
    """Return the most that a sequence of LENGTH tokens holds while it decodes."""
    recorder = _UsageRecorder(worker)
    worker.engine.stat_logger = recorder
    prompt = random.Random(0).choices(range(_PROMPT_VOCAB_SIZE), k=LENGTH - _NEW_TOKENS)
    request = GenerateRequest(input_ids=prompt, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    list(worker.generate(request))
    return round(max(recorder.usages) * worker.info.cache_bytes)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder)
        with ModelWorker(folder, "float16", "cpu", runner="fused", max_model_len=LENGTH) as worker:
            print(f"A sequence of {LENGTH} tokens holds {format_size(held_bytes(worker))}.")
        with ModelWorker(folder, "float16", "cpu", runner="fused", kv_cache_size="64MB") as worker:
            print(f"A cache of 64 MB holds a context of {worker.info.context_length} tokens.")


if __name__ == "__main__":
    main()
