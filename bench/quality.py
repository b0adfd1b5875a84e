"""Perplexity for each dtype beside transformers' own, and distance from the exact weights.

The text is the start of Python's language reference, as `pydoc` ships it.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from bench.plain import load
from worker import ModelWorker
from worker.engine.batch import Chunk
from worker.engine.sequence import Sequence
from worker.kv_cache.page_pool import pages_for
from worker.options import DEFAULT_MODEL
from worker.quantization.scales import rounded_to_nf4
from worker.runners.checks import mean_kl

_TOPICS = ("objects", "execmodel", "exceptions", "naming", "truth", "assignment", "import", "class")


def passages(path: str, count: int, length: int) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(path)
    texts = (" ".join(topics[name].replace("*", "").split()) for name in _TOPICS[:count])
    return [tokenizer.encode(text)[:length] for text in texts]


def served_logits(worker: ModelWorker, texts: list[list[int]], adapter: int = 0) -> Tensor:
    """Straight from the runner, so the worker must be idle and is no use afterwards."""
    parts: list[Any] = []
    for ids in texts:
        sequence = Sequence(ids, scored=0, adapter=adapter, pages=list(range(pages_for(len(ids)))))
        worker.client._engine.runner.run(
            [Chunk(sequence, 0, len(ids))], lambda _, __, x: parts.append(x)
        )
    return torch.from_numpy(np.concatenate(parts))


@torch.inference_mode()
def own_logits(model: Any, texts: list[list[int]]) -> Tensor:
    return torch.cat(
        [model(input_ids=torch.tensor([ids]), return_dict=True).logits[0].float() for ids in texts]
    )


def with_exact_nf4(model: Any) -> Any:
    """A float32 model whose linear weights are what NF4 keeps of them."""
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module is not model.get_output_embeddings():
            module.weight.data = rounded_to_nf4(module.weight.data)
    return model


def perplexity(logits: Tensor, texts: list[list[int]]) -> float:
    targets = torch.tensor([token for ids in texts for token in (*ids[1:], -100)])
    return float(torch.nn.functional.cross_entropy(logits, targets).exp())


def _rounded(path: str, original: str, texts: list[list[int]]) -> Iterator[tuple[str, Tensor]]:
    read = partial(AutoModelForCausalLM.from_pretrained, dtype=torch.float32)
    if (file := Path(path)).suffix == ".gguf":  # this needs the gguf package
        yield "its dequantised weights", own_logits(read(file.parent, gguf_file=file.name), texts)
        return
    with ModelWorker(path, "int4", "cpu") as worker:
        yield "Tokenwell", served_logits(worker, texts)
    model = load(path, "int4", "cpu") if path == original else read(path)
    yield "transformers", own_logits(model, texts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-path", default=DEFAULT_MODEL)
    parser.add_argument("rounded", nargs="*", help="quantised folders or GGUF files, to compare")
    arguments = parser.parse_args()
    path = arguments.model_path
    texts = passages(path, len(_TOPICS), 256)
    model = load(path, "float32", "cpu")
    exact = own_logits(model, texts)
    exact_nf4 = own_logits(with_exact_nf4(model), texts)
    print(f"{len(exact)} tokens; exact NF4 is {mean_kl(exact, exact_nf4):.3f} nats from float32")
    if arguments.rounded:
        for other in (path, *arguments.rounded):
            distances = (
                f"{who} {mean_kl(exact, x):.3f}" for who, x in _rounded(other, path, texts)
            )
            print(f"{other}: KL from float32 in {', '.join(distances)}", flush=True)
        return
    for dtype in ("float32", "float16", "bfloat16", "int8", "int4"):
        with ModelWorker(path, dtype, "cpu") as worker:
            ours = served_logits(worker, texts)
        theirs = own_logits(load(path, dtype, "cpu"), texts)
        reference = exact_nf4 if dtype == "int4" else exact
        print(
            f"{dtype:<9} perplexity {perplexity(ours, texts):.3f}"
            f" (transformers {perplexity(theirs, texts):.3f}),"
            f" KL {mean_kl(reference, ours):.1e} (transformers {mean_kl(reference, theirs):.1e})",
            flush=True,
        )


if __name__ == "__main__":
    main()
