"""The script that Tokenwell replaces: one `generate` thread for each request."""

import argparse
import json
import queue
import threading
from collections.abc import Iterator
from typing import Any

import torch
import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from transformers import AutoModelForCausalLM, AutoTokenizer

from worker.kernels.quantize import bitsandbytes_functions
from worker.loading.plan import Plan
from worker.options import DEFAULT_MODEL


class _Streamer:
    def __init__(self) -> None:
        self.ids: queue.Queue[int | None] = queue.Queue()

    def put(self, value: torch.Tensor) -> None:
        if value.dim() == 1:  # the prompt comes first, with two
            self.ids.put(int(value))

    def end(self) -> None:
        self.ids.put(None)


def load(path: str, dtype: str, device: str) -> Any:
    """The model as transformers alone runs it."""
    options: dict[str, Any] = {"dtype": dtype}
    if dtype in ("int4", "int8"):
        bitsandbytes_functions()
        plan = Plan(dtype, torch.bfloat16, torch.bfloat16, 0, {}, None, False)
        options = {"dtype": plan.floats, "quantization_config": plan.bitsandbytes()}
    return AutoModelForCausalLM.from_pretrained(path, device_map=device, **options)


def create_app(path: str, dtype: str, device: str) -> FastAPI:
    model, tokenizer, app = (
        load(path, dtype, device),
        AutoTokenizer.from_pretrained(path),
        FastAPI(),
    )

    @app.get("/health")
    def health() -> str:
        return "ok"

    @app.post("/generate_stream")
    async def generate_stream(request: Request) -> StreamingResponse:
        body, streamer = await request.json(), _Streamer()
        inputs = tokenizer(body["prompt"], return_tensors="pt").to(device)
        count = body["max_new_tokens"]
        options = {"max_new_tokens": count, "min_new_tokens": count, "streamer": streamer}
        threading.Thread(target=model.generate, kwargs={**inputs, **options}).start()

        def lines() -> Iterator[str]:
            for token in iter(streamer.ids.get, None):
                yield json.dumps({"token_id": token, "error_code": 0}) + "\n"

        return StreamingResponse(lines())

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--port", type=int, default=10001)
    arguments = parser.parse_args()
    app = create_app(arguments.model_path, arguments.dtype, arguments.device)
    uvicorn.run(app, host="127.0.0.1", port=arguments.port, log_level="warning")


if __name__ == "__main__":
    main()
