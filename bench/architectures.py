"""Serve a tiny random checkpoint of every built-in causal architecture, against `generate`."""

import argparse
import json
import logging
import multiprocessing
import random
import tempfile
import warnings
from collections import defaultdict
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.shrink import VOCABULARY, save_shrunk
from worker import GenerateRequest, LoadError, ModelWorker
from worker.errors import summary

_SECONDS = 120
_NEW_TOKENS = 12
_AS_FORWARD = "as its own forward, from which `generate` differs"


@dataclass
class Result:
    kind: str
    outcome: str  # "exact", "not shrunk", or what went wrong
    runner: str = ""
    batches: bool = False
    reuses: bool = False
    detail: str = ""


def examine(kind: str) -> Result:
    """Three prompts together and one alone, then a follow-up, all in float32."""
    with tempfile.TemporaryDirectory() as name:
        prompts = [random.Random(n).choices(range(3, VOCABULARY), k=n) for n in (100, 5, 33)]
        try:
            save_shrunk(kind, Path(name))
            model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
            prompts.append([*prompts[0], 7, 8, 9])
            expected = [_generate(model, prompt) for prompt in prompts]
        except Exception as error:
            return Result(kind, "not shrunk", detail=summary(error))
        try:
            with ModelWorker(name, "float32", "cpu", threads=1, max_step_tokens=48) as worker:
                greedy = {"max_new_tokens": _NEW_TOKENS, "temperature": 0, "ignore_eos": True}
                requests = [GenerateRequest.parse({"input_ids": p, **greedy}) for p in prompts]
                runs = [list(stream) for stream in list(map(worker.generate, requests[:3]))]
                runs += [list(worker.generate(requests[i])) for i in (3, 1)]
        except Exception as error:
            return Result(
                kind, "refused" if isinstance(error, LoadError) else "failed", detail=summary(error)
            )
    served = [[event.token_id for event in run] for run in runs]
    info, usage = worker.info, runs[3][-1].usage
    failed = "".join(f"; {c.name}: {c.detail}" for c in info.checks if not c.passed)
    reuses = bool(usage and usage.cached_tokens)
    outcome = "exact" if served == [*expected, expected[1]] else "differs"
    if outcome == "differs" and all(
        map(partial(_is_greedy, model), [*prompts, prompts[1]], served)
    ):
        outcome = _AS_FORWARD
    return Result(kind, outcome, info.runner, info.batching, reuses, info.runner_reason + failed)


def _generate(model: transformers.PreTrainedModel, prompt: list[int]) -> list[int]:
    ids = torch.tensor([prompt])
    options = {"max_new_tokens": _NEW_TOKENS, "eos_token_id": -1, "forced_eos_token_id": None}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **options)
    return list(output[0, len(prompt) :].tolist())


@torch.inference_mode()
def _is_greedy(model: transformers.PreTrainedModel, prompt: list[int], output: list[int]) -> bool:
    inputs = (torch.tensor([prompt + output[:i]]) for i in range(len(output)))
    return [int(model(ids).logits[0, -1].argmax()) for ids in inputs] == output


def table(results: list[Result]) -> str:
    rows = defaultdict(list)
    for r in results:
        how = f"{r.runner}{', batched' * r.batches}{', reuses prefixes' * r.reuses}"
        rows[how if r.outcome == "exact" else r.outcome].append(r.kind)
    lines = [
        f"| {how} | {len(kinds)} | {', '.join(kinds)} |" for how, kinds in sorted(rows.items())
    ]
    return "\n".join(["| Served | Count | Model types |", "|---|---|---|", *lines])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = []
    for kind in parser.parse_args().kinds:
        with multiprocessing.Pool(1) as pool:  # so that a crash or a hang ends only its own run
            try:
                results.append(pool.apply_async(examine, [kind]).get(_SECONDS))
            except multiprocessing.TimeoutError:
                results.append(Result(kind, "timed out"))
        print(json.dumps(asdict(results[-1])), flush=True)
    print(table(results))
    raise SystemExit(any(r.outcome in ("differs", "failed", "timed out") for r in results))


if __name__ == "__main__":
    main()
