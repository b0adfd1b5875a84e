"""Passages are the token sequences to calibrate and measure on, from a file or from the model."""

import logging
from itertools import zip_longest
from pathlib import Path

from transformers import PreTrainedTokenizerBase
from transformers.utils.logging import tqdm

from worker.calibration.calibration_file import read_calibration_text
from worker.calibration.lazy_model import Passages
from worker.client import EngineClient
from worker.engine.request import EngineRequest
from worker.errors import LoadError
from worker.inputs.prepared import PreparedRequest
from worker.request_types.messages import Conversation
from worker.sampling.params import SamplingParams
from worker.tool_calls.deltas import PlainTextParser

log = logging.getLogger(__name__)

# Passages start from these. If the model has a chat template, every second one is a chat instead.
_TEXT_PROMPTS = (
    "The",
    "In 19",
    "def ",
    "Chapter 1\n",
    "Abstract\n",
    "Yesterday",
    "# ",
    "Q:",
    "She",
    "According to",
    "import ",
    "How to",
    "1.",
    "La",
    "今天",
    "We",
    "Theorem",
    "A",
    "{",
    "Die",
)
_CHAT_PROMPTS = (
    "Tell me a story.",
    "Explain something surprising from physics or biology.",
    "Write a useful function, and say how it works.",
    "Pose a problem in arithmetic, and solve it step by step.",
    "请介绍一座城市的历史。",
    "Write an encyclopedia article about a person or an event.",
    "Draft an email about a change of plan.",
)

_MIN_PASSAGES = 4
# For each token of a passage, excerpts of a file start at least this many characters apart.
_MIN_STRIDE_PER_TOKEN = 8
# For each token of a passage, an excerpt has this many characters, which is nearly always enough.
_EXCERPT_CHARACTERS_PER_TOKEN = 12


def generate_passages(
    client: EngineClient, count: int, length: int, *, has_chat_template: bool
) -> Passages:
    """Sample passages from the model itself, so that its activations are those of real use."""
    passages = []
    requests = []
    for index in range(count):
        prompt_ids = client.tokenize(_prompt(index, has_chat_template=has_chat_template))
        prompt_ids = prompt_ids[: length // 2]
        passages.append(prompt_ids)
        max_tokens = length - len(prompt_ids)
        sampling = SamplingParams(temperature=1.0)
        requests.append(EngineRequest(list(prompt_ids), max_tokens, sampling, seed=index))

    log.info("Generating %d tokens of calibration and evaluation text", count * length)
    streams = client.submit(PreparedRequest(passages, requests, PlainTextParser))
    for events in tqdm(zip_longest(*streams), total=length - 1, desc="Writing"):
        for passage, event in zip(passages, events, strict=True):
            if event:
                passage.append(event.token_id)
    return passages


def read_passages(
    path: Path, tokenizer: PreTrainedTokenizerBase, count: int, length: int
) -> Passages:
    """Return passages from all over a file. A short file gives fewer than `count`."""
    text = read_calibration_text(path, tokenizer, max_records=count * length)
    min_stride = _MIN_STRIDE_PER_TOKEN * length
    stride = max(min_stride, len(text) // count)
    passages = []
    for start in range(0, len(text), stride):
        token_ids = tokenizer.encode(text[start : start + _EXCERPT_CHARACTERS_PER_TOKEN * length])
        if len(token_ids) >= length:
            passages.append(token_ids[:length])
    if len(passages) < _MIN_PASSAGES:
        needed = _MIN_PASSAGES * min_stride
        raise LoadError(f"{path} is too short to calibrate on: give {needed:,} characters.")
    return passages[:count]


def _prompt(index: int, *, has_chat_template: bool) -> str | Conversation:
    pair_index = index // 2
    if has_chat_template and index % 2 == 1:
        content = _CHAT_PROMPTS[pair_index % len(_CHAT_PROMPTS)]
        return Conversation.parse({"messages": [{"role": "user", "content": content}]})
    return _TEXT_PROMPTS[pair_index % len(_TEXT_PROMPTS)]
