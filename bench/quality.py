"""Measure each dtype's perplexity beside transformers' own, and its KL from the exact weights.

The text is the start of Python's language reference, as `pydoc` ships it, unless --text names a
file.
"""

import argparse
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.oracles import (
    TOPICS,
    dequantized_model,
    load_reference,
    passages,
    reference_logits,
    with_exact_nf4,
)
from tests.served_logits import served_logits
from worker import ModelWorker
from worker.options import DEFAULT_MODEL, format_size
from worker.runners.checks import mean_kl

_PASSAGE_TOKENS = 256
_MAX_CHARACTERS = 16 * _PASSAGE_TOKENS
_NO_TARGET = -100  # cross_entropy ignores this label.


def perplexity(logits: Tensor, texts: list[list[int]]) -> float:
    targets = []
    for token_ids in texts:
        targets += [*token_ids[1:], _NO_TARGET]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets)).exp())


def _passages_of_file(path: str, file: Path) -> list[list[int]]:
    """Return the token ids of passages that are spread evenly over a text file."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    text = file.read_text(encoding="utf-8")
    starts = [len(text) * index // len(TOPICS) for index in range(len(TOPICS))]
    excerpts = [text[start : start + _MAX_CHARACTERS] for start in starts]
    return [tokenizer.encode(excerpt)[:_PASSAGE_TOKENS] for excerpt in excerpts]


def _transformers_model(path: str, original: str) -> torch.nn.Module:
    model: torch.nn.Module
    if path == original:
        model = load_reference(path, "int4", "cpu")
    elif path.endswith(".gguf"):
        model = dequantized_model(path)
    else:
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return model


def _compare_checkpoints(
    paths: list[str], texts: list[list[int]], exact: Tensor, *, with_transformers: bool
) -> None:
    """Print each checkpoint's KL. The first is the original, which is quantized while loading."""
    for path in paths:
        with ModelWorker(path, "int4", "cpu") as worker:
            kl = mean_kl(exact, served_logits(worker, texts))
            line = f"{path}: {format_size(worker.info.weight_bytes)}, KL from float32 {kl:.4f}"
        if with_transformers:
            theirs = reference_logits(_transformers_model(path, paths[0]), texts)
            line += f" (in transformers {mean_kl(exact, theirs):.4f})"
        print(line, flush=True)


def _compare_kv_caches(path: str, texts: list[list[int]], exact: Tensor) -> None:
    """Print the KL and the size of each type of KV cache, beside weights in int4."""
    for kv_cache_dtype in ("auto", "int8"):
        with ModelWorker(path, "int4", "cpu", kv_cache_dtype=kv_cache_dtype) as worker:
            layout = worker.engine.runner.traits.cache_layout
            assert layout is not None
            print(
                f"{worker.info.kv_cache_dtype} KV cache: "
                f"{layout.bytes_per_slot * len(layout.groups)} bytes for each token, "
                f"KL from float32 {mean_kl(exact, served_logits(worker, texts)):.4f}",
                flush=True,
            )


def _compare_dtypes(path: str, texts: list[list[int]], exact: Tensor, exact_nf4: Tensor) -> None:
    for dtype in ("float32", "float16", "bfloat16", "int8", "int4"):
        with ModelWorker(path, dtype, "cpu") as worker:
            ours = served_logits(worker, texts)
        theirs = reference_logits(load_reference(path, dtype, "cpu"), texts)
        expected = exact_nf4 if dtype == "int4" else exact
        print(
            f"{dtype:<9} perplexity {perplexity(ours, texts):.3f}"
            f" (transformers {perplexity(theirs, texts):.3f}),"
            f" KL {mean_kl(expected, ours):.1e} (transformers {mean_kl(expected, theirs):.1e})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("quantized", nargs="*", help="quantized folders or GGUF files to compare")
    parser.add_argument("--text", type=Path, help="a text file to measure on")
    parser.add_argument(
        "--kv-cache", action="store_true", help="compare KV caches, on the passages joined into one"
    )
    parser.add_argument(
        "--only-ours", action="store_true", help="do not run the quantized files in transformers"
    )
    arguments = parser.parse_args()
    path = arguments.model_path

    texts = passages(path, len(TOPICS), _PASSAGE_TOKENS)
    if arguments.text:
        texts = _passages_of_file(path, arguments.text)
    if arguments.kv_cache:
        texts = [list(chain.from_iterable(texts))]
    model = load_reference(path, "float32", "cpu")
    exact = reference_logits(model, texts)
    print(f"{len(exact)} tokens")
    if arguments.kv_cache:
        _compare_kv_caches(path, texts, exact)
    elif arguments.quantized:
        paths = [path, *arguments.quantized]
        _compare_checkpoints(paths, texts, exact, with_transformers=not arguments.only_ours)
    else:
        exact_nf4 = reference_logits(with_exact_nf4(model), texts)
        print(f"Exact NF4 is {mean_kl(exact, exact_nf4):.3f} nats from float32")
        _compare_dtypes(path, texts, exact, exact_nf4)


if __name__ == "__main__":
    main()
