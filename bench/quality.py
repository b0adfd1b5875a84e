"""Measure each dtype's perplexity beside transformers' own, and its KL from the exact weights.

The text is the start of Python's language reference, as `pydoc` ships it.
"""

import argparse

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM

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
from worker.options import DEFAULT_MODEL
from worker.runners.checks import mean_kl

_PASSAGE_TOKENS = 256
_NO_TARGET = -100  # cross_entropy ignores this label.


def perplexity(logits: Tensor, texts: list[list[int]]) -> float:
    targets = []
    for token_ids in texts:
        targets += [*token_ids[1:], _NO_TARGET]
    return float(torch.nn.functional.cross_entropy(logits, torch.tensor(targets)).exp())


def _quantized_logits(path: str, original: str, texts: list[list[int]]) -> dict[str, Tensor]:
    """Return the logits of a quantized checkpoint, by the name of whatever computed them."""
    with ModelWorker(path, "int4", "cpu") as worker:
        ours = served_logits(worker, texts)
    model: torch.nn.Module
    if path == original:
        model = load_reference(path, "int4", "cpu")
    elif path.endswith(".gguf"):
        model = dequantized_model(path)
    else:
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
    return {"Tokenwell": ours, "transformers": reference_logits(model, texts)}


def _compare_checkpoints(paths: list[str], texts: list[list[int]], exact: Tensor) -> None:
    """Print each checkpoint's KL. The first is the original, which is quantized while loading."""
    for path in paths:
        distances = []
        for name, logits in _quantized_logits(path, paths[0], texts).items():
            distances.append(f"{name} {mean_kl(exact, logits):.3f}")
        print(f"{path}: KL from float32 in {', '.join(distances)}", flush=True)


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
    arguments = parser.parse_args()
    path = arguments.model_path

    texts = passages(path, len(TOPICS), _PASSAGE_TOKENS)
    model = load_reference(path, "float32", "cpu")
    exact = reference_logits(model, texts)
    exact_nf4 = reference_logits(with_exact_nf4(model), texts)
    print(f"{len(exact)} tokens; exact NF4 is {mean_kl(exact, exact_nf4):.3f} nats from float32")
    if arguments.quantized:
        _compare_checkpoints([path, *arguments.quantized], texts, exact)
    else:
        _compare_dtypes(path, texts, exact, exact_nf4)


if __name__ == "__main__":
    main()
