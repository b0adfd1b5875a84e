"""Serve a model in the naive way, with one thread of transformers' `generate` for each request."""

import argparse
import json

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import StreamingResponse
from transformers import AutoTokenizer

from bench.plain import stream
from tests.oracles import load_reference
from worker.options import DEFAULT_MODEL


def create_app(path: str, dtype: str, device: str) -> FastAPI:
    """Return an app with just enough of /generate_stream for the benchmarks' client."""
    model = load_reference(path, dtype, device)
    tokenizer = AutoTokenizer.from_pretrained(path)
    app = FastAPI()

    @app.get("/health")
    def health() -> str:
        return "ok"

    @app.post("/generate_stream")
    async def generate_stream(request: Request) -> StreamingResponse:
        body = await request.json()
        tokens = stream(model, tokenizer.encode(body["prompt"]), body["max_new_tokens"])
        lines = (json.dumps({"token_id": token, "error_code": 0}) + "\n" for token in tokens)
        return StreamingResponse(lines)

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
