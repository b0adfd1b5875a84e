"""The baseline streams tokens with transformers alone, on a `generate` thread per request."""

import queue
import threading
from collections.abc import Iterator

import torch
from transformers import PreTrainedModel


class _Streamer:
    """`generate` calls this with each token. None in the queue marks the end."""

    def __init__(self) -> None:
        self.token_ids: queue.Queue[int | None] = queue.Queue()

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # The first call has the prompt, with two dimensions.
            self.token_ids.put(int(value))

    def end(self) -> None:
        self.token_ids.put(None)


def stream(model: PreTrainedModel, prompt: list[int], count: int) -> Iterator[int]:
    """Start generating exactly `count` tokens on a new thread, and return an iterator over them."""
    streamer = _Streamer()
    input_ids = torch.tensor([prompt], device=model.device)

    def generate() -> None:
        try:
            model.generate(
                input_ids=input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=count,
                min_new_tokens=count,
                streamer=streamer,
            )
        finally:
            streamer.end()

    threading.Thread(target=generate).start()
    return iter(streamer.token_ids.get, None)
