"""A model as transformers alone runs it."""

import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from worker.quantization.scales import bitsandbytes_functions


class _Streamer:
    def __init__(self) -> None:
        self.ids: queue.Queue[int | None] = queue.Queue()

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # the prompt comes first, with two
            self.ids.put(int(value))

    def end(self) -> None:
        self.ids.put(None)


def load(path: str, dtype: str, device: str) -> Any:
    options: dict[str, Any] = {"dtype": dtype}
    if dtype in ("int4", "int8"):
        bitsandbytes_functions()
        config = BitsAndBytesConfig(
            load_in_8bit=dtype == "int8",
            load_in_4bit=dtype == "int4",
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
        options = {"dtype": torch.bfloat16, "quantization_config": config}
    return AutoModelForCausalLM.from_pretrained(path, device_map=device, **options)


def stream(model: Any, ids: list[int], count: int) -> Iterator[int]:
    """Tokens from a `generate` thread of their own, which starts at once."""
    streamer, prompt = _Streamer(), torch.tensor([ids], device=model.device)
    options = {"max_new_tokens": count, "min_new_tokens": count, "streamer": streamer}
    inputs = {"input_ids": prompt, "attention_mask": torch.ones_like(prompt)}

    def generate() -> None:
        try:
            model.generate(**inputs, **options)
        finally:
            streamer.end()

    threading.Thread(target=generate).start()
    return iter(streamer.ids.get, None)
