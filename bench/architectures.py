"""Serve a tiny random checkpoint of every built-in architecture, and compare with `generate`."""

import argparse
import json
import logging
import multiprocessing
import random
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from bench.shrink import VOCABULARY, save_shrunk
from streaming import TokenEvent
from worker import GenerateRequest, LoadError, ModelWorker
from worker.errors import summarize_error

_TIMEOUT_SECONDS = 300
_NEW_TOKENS = 12
_FIRST_ORDINARY_TOKEN = 3
_PROMPT_LENGTHS = (100, 5, 33)
_MAX_STEP_TOKENS = 48  # The longest prompt then needs a chunked prefill.
_MATCHES_ONLY_FORWARD = "as its own forward, from which `generate` differs"
_FAILURES = ("differs", "failed", "timed out")


@dataclass
class Result:
    """A result says how one architecture was served, and whether its tokens were right."""

    kind: str  # This is the config's `model_type`, or a published model's name.
    outcome: str  # This is "exact", "not shrunk", or a description of what went wrong.
    runner: str = ""
    batches: bool = False
    reuses: bool = False  # This is true if the follow-up hit the prefix cache.
    detail: str = ""


def examine(model_type: str) -> Result:
    """Shrink an architecture's default config, and examine that checkpoint."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            save_shrunk(model_type, Path(folder))
            model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        except Exception as error:
            return Result(model_type, "not shrunk", detail=summarize_error(error))
        return examine_checkpoint(model_type, folder, model)


def examine_checkpoint(
    name: str, folder: str, model: transformers.PreTrainedModel, long_prompt_length: int = 0
) -> Result:
    """Serve some prompts in a batch, then a follow-up, and then one prompt alone, in float32.

    `model` is the same checkpoint as transformers loads it.
    """
    batch = [_random_prompt(length) for length in (*_PROMPT_LENGTHS, long_prompt_length) if length]
    follow_up = [*batch[0], 7, 8, 9]
    alone = batch[1]
    try:
        expected = [_generate_greedily(model, prompt) for prompt in [*batch, follow_up]]
        expected.append(expected[batch.index(alone)])
    except Exception as error:
        return Result(name, "not shrunk", detail=summarize_error(error))
    try:
        with ModelWorker(
            folder, "float32", "cpu", threads=1, max_step_tokens=_MAX_STEP_TOKENS
        ) as worker:
            batch_replies = _serve_together(worker, batch)
            [follow_up_reply] = _serve_together(worker, [follow_up])
            [alone_reply] = _serve_together(worker, [alone])
    except LoadError as error:
        return Result(name, "refused", detail=summarize_error(error))
    except Exception as error:
        return Result(name, "failed", detail=summarize_error(error))

    served = [_token_ids(reply) for reply in [*batch_replies, follow_up_reply, alone_reply]]
    prompts_and_outputs = zip([*batch, follow_up, alone], served, strict=True)
    if served == expected:
        outcome = "exact"
    elif all(_matches_forward(model, prompt, output) for prompt, output in prompts_and_outputs):
        outcome = _MATCHES_ONLY_FORWARD
    else:
        outcome = "differs"

    detail = worker.info.runner_reason
    for check in worker.info.checks:
        if not check.passed:
            detail += f"; {check.name}: {check.detail}"
    usage = follow_up_reply[-1].usage
    return Result(
        name,
        outcome,
        runner=worker.info.runner,
        batches=worker.info.batching,
        reuses=usage is not None and usage.cached_tokens > 0,
        detail=detail,
    )


def _random_prompt(length: int) -> list[int]:
    return random.Random(length).choices(range(_FIRST_ORDINARY_TOKEN, VOCABULARY), k=length)


def _serve_together(worker: ModelWorker, prompts: list[list[int]]) -> list[list[TokenEvent]]:
    """Submit all the prompts before reading any reply, so that they share a batch."""
    streams = []
    for prompt in prompts:
        request = GenerateRequest(
            input_ids=prompt, max_new_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True
        )
        streams.append(worker.generate(request))
    return [list(stream) for stream in streams]


def _token_ids(reply: list[TokenEvent]) -> list[int]:
    return [event.token_id for event in reply]


def _generate_greedily(model: transformers.PreTrainedModel, prompt: list[int]) -> list[int]:
    input_ids = torch.tensor([prompt])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        do_sample=False,
        max_new_tokens=_NEW_TOKENS,
        eos_token_id=-1,
        forced_eos_token_id=None,
    )
    return list(output[0, len(prompt) :].tolist())


@torch.inference_mode()
def _matches_forward(
    model: transformers.PreTrainedModel, prompt: list[int], output: list[int]
) -> bool:
    """Return True if each output token is the argmax of a plain forward pass with no cache."""
    for index, token_id in enumerate(output):
        logits = model(torch.tensor([prompt + output[:index]])).logits
        if int(logits[0, -1].argmax()) != token_id:
            return False
    return True


def _examine_in_subprocess(examine_one: Callable[[str], Result], name: str) -> Result:
    """Use a process for each model, so that a crash or a hang ends only that one's run."""
    with multiprocessing.Pool(1) as pool:
        try:
            return pool.apply_async(examine_one, [name]).get(_TIMEOUT_SECONDS)
        except multiprocessing.TimeoutError:
            return Result(name, "timed out")


def _row_label(result: Result) -> str:
    if result.outcome != "exact":
        return result.outcome
    label = result.runner
    if result.batches:
        label += ", batched"
    if result.reuses:
        label += ", reuses prefixes"
    return label


def markdown_table(results: list[Result]) -> str:
    """Return a table that groups the architectures by how they were served."""
    model_types_by_label = defaultdict(list)
    for result in results:
        model_types_by_label[_row_label(result)].append(result.kind)
    lines = ["| Served | Count | Models |", "|---|---|---|"]
    for label, model_types in sorted(model_types_by_label.items()):
        lines.append(f"| {label} | {len(model_types)} | {', '.join(model_types)} |")
    return "\n".join(lines)


def sweep(examine_one: Callable[[str], Result], names: list[str]) -> None:
    """Print each model's result and then a table, and exit with an error if any was wrong."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    results = []
    for name in names:
        result = _examine_in_subprocess(examine_one, name)
        print(json.dumps(asdict(result)), flush=True)
        results.append(result)
    print(markdown_table(results))
    if any(result.outcome in _FAILURES for result in results):
        raise SystemExit(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES))
    sweep(examine, parser.parse_args().model_types)


if __name__ == "__main__":
    main()
