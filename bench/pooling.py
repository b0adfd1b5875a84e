"""Compare embedding and reranking over HTTP with sentence-transformers in its own process.

The passages are paragraphs of Python's language reference, as `pydoc` ships it. The contenders take
turns in each round, and the figures are medians.
"""

import argparse
import base64
import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import httpx
import numpy as np
from sentence_transformers import CrossEncoder, SentenceTransformer

from bench.process import server_process

EMBEDDERS = ("sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2")
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
_QUERY = "When is the finally clause of a try statement run?"
_MIN_CHARACTERS = 20


def mixed_passages(count: int) -> list[str]:
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    usable = sorted(each for each in paragraphs if len(each) >= _MIN_CHARACTERS)
    return random.Random(0).sample(usable, count)


def embed(url: str, texts: list[str]) -> Any:
    body = {"input": texts, "truncate": True, "encoding_format": "base64"}
    reply = httpx.post(f"{url}/v1/embeddings", json=body, timeout=None, trust_env=False)
    items = reply.raise_for_status().json()["data"]
    return np.stack([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def rerank(url: str, texts: list[str]) -> Any:
    body = {"query": _QUERY, "documents": texts, "truncate": True, "return_documents": False}
    reply = httpx.post(f"{url}/v1/rerank", json=body, timeout=None, trust_env=False)
    results = sorted(reply.raise_for_status().json()["results"], key=lambda each: each["index"])
    return np.array([[result["relevance_score"] for result in results]])


def _in_process(name: str) -> Callable[[list[str]], Any]:
    if name != RERANKER:
        return SentenceTransformer(name, device="cpu").encode
    model = CrossEncoder(name, device="cpu")
    return lambda texts: model.predict([(_QUERY, text) for text in texts])[None]


def compare(name: str, texts: list[str], rounds: int) -> None:
    contenders = {"sentence-transformers": _in_process(name)}
    with ExitStack() as stack:
        for dtype in ("float32", "int8"):
            flags = ("--model-path", name, "--dtype", dtype, "--device", "cpu")
            url = stack.enter_context(server_process("server", *flags)).url
            contenders[dtype] = partial(rerank if name == RERANKER else embed, url)
        seconds: dict[str, list[float]] = {label: [] for label in contenders}
        results = {}
        for _ in range(rounds):
            for label, run in contenders.items():
                started_at = time.perf_counter()
                results[label] = run(texts)
                seconds[label].append(time.perf_counter() - started_at)

    print(name)
    expected = results["sentence-transformers"]
    baseline = statistics.median(seconds["sentence-transformers"])
    for label, rows in results.items():
        median = statistics.median(seconds[label])
        norms = np.linalg.norm(rows, axis=1) * np.linalg.norm(expected, axis=1)
        print(
            f"  {label}: {len(texts) / median:.0f} texts/s, {baseline / median:.2f} times, largest "
            f"difference {np.abs(rows - expected).max():.1e}, "
            f"lowest cosine {((rows * expected).sum(1) / norms).min():.4f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*EMBEDDERS, RERANKER])
    parser.add_argument("--passages", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.models:
        compare(name, mixed_passages(arguments.passages), arguments.rounds)


if __name__ == "__main__":
    main()
