"""Text to calibrate on, and other text to measure on."""

import logging
from itertools import zip_longest
from pathlib import Path
from typing import Any

from transformers.utils.logging import tqdm

from worker.calibration.calibration_file import read_calibration_text
from worker.client import EngineClient
from worker.engine.request import EngineRequest
from worker.errors import LoadError
from worker.inputs.prepared import PreparedRequest
from worker.request_types.messages import Conversation
from worker.sampling.params import SamplingParams
from worker.tool_calls.deltas import PlainTextParser

log = logging.getLogger(__name__)

# Half of the passages start from these; where there is a chat format, the rest answer a request.
_STARTS = (
    *("The", "In 19", "def ", "Chapter 1\n", "Abstract\n", "Yesterday", "# ", "Q:", "She"),
    *("According to", "import ", "How to", "1.", "La", "今天", "We", "Theorem", "A", "{", "Die"),
)
_REQUESTS = (
    "Tell me a story.",
    "Explain something surprising from physics or biology.",
    "Write a useful function, and say how it works.",
    "Pose a problem in arithmetic, and solve it step by step.",
    "请介绍一座城市的历史。",
    "Write an encyclopedia article about a person or an event.",
    "Draft an email about a change of plan.",
)


def written_by_model(client: EngineClient, chats: bool, count: int, length: int) -> list[list[int]]:
    """Sampled from the model's own distribution, so that its inputs are those of real use."""
    prompts = []
    for number in range(count):
        turn = {"role": "user", "content": _REQUESTS[number // 2 % len(_REQUESTS)]}
        start, chat = _STARTS[number // 2 % len(_STARTS)], Conversation.parse({"messages": [turn]})
        prompts.append(client.tokenize(chat if number % 2 and chats else start)[: length // 2])
    log.info("The model writes %d tokens to calibrate and measure on", count * length)
    jobs = [
        EngineRequest([*ids], length - len(ids), SamplingParams(1.0), seed=n)
        for n, ids in enumerate(prompts)
    ]
    streams = client.submit(PreparedRequest(prompts, jobs, PlainTextParser))
    for events in tqdm(zip_longest(*streams), total=length - 1, desc="Writing"):
        for ids, event in zip(prompts, events, strict=True):
            ids += [event.token_id] if event else []
    return prompts


def from_file(path: Path, tokenizer: Any, count: int, length: int) -> list[list[int]]:
    """Passages from all over the file: fewer than `count`, if it is short."""
    text = read_calibration_text(path, tokenizer, most_records=count * length)
    size = max(8 * length, len(text) // count)
    pieces = (text[at : at + 12 * length] for at in range(0, len(text), size))
    passages = [ids[:length] for ids in map(tokenizer.encode, pieces) if len(ids) >= length]
    if len(passages) < 4:
        raise LoadError(f"{path} is too short to calibrate on: give {32 * length:,} characters.")
    return passages[:count]
