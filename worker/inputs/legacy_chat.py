"""Chat for models from before chat templates: what each family's own `chat()` builds.

A format is recognised by what the checkpoint's code offers, and calls that code where it can.
Any other is learnt from the model's own `chat()`.
"""

import logging
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from worker.compat.chats import CONVENTIONS, Convention, OwnChat, Rounds
from worker.errors import RequestError, summary
from worker.inputs.message_transforms import Turns
from worker.tokenizer import Tokenizer

log = logging.getLogger(__name__)

# A question with a line break, which shows if a list of turns has merely been printed.
_QUESTION, _HISTORY = "How deep?\nTell me.", [("Is it dry?", "Never"), ("Is it old?", "Very")]
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")


@dataclass(frozen=True)
class ChatFormat:
    """`render` gives text, to which the tokenizer adds its special tokens, or ids and texts."""

    name: str
    render: Callable[[Turns], str | list[int | str]]
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # control tokens that are not special tokens
    tokenises: bool = False  # by itself, reading all of a message as text


def find_chat_format(
    model: Any, tokenizer: Tokenizer, settings: dict[str, Any]
) -> ChatFormat | None:
    """`settings` is the generation config."""
    hf_tokenizer = tokenizer.hf_tokenizer
    if hasattr(hf_tokenizer, "build_chat_input"):
        return _role_tokens(tokenizer)
    if hasattr(hf_tokenizer, "build_prompt"):
        return ChatFormat(
            "the tokenizer's build_prompt", lambda t: hf_tokenizer.build_prompt(*_rounds(t))
        )
    if hasattr(hf_tokenizer, "gmask_token_id"):
        return ChatFormat("numbered rounds", _numbered_rounds, markers=("[gMASK]", "[MASK]"))
    if "user_token_id" in settings and "assistant_token_id" in settings:
        return _speaker_ids(settings["user_token_id"], settings["assistant_token_id"])
    if settings.get("chat_format") == "chatml" and hasattr(hf_tokenizer, "im_start_id"):
        return _chatml(tokenizer)
    problems = []
    ways = [partial(_build_inputs, model, tokenizer)] * hasattr(model, "build_inputs")
    ways += [partial(_own_chat, model, tokenizer, c) for c in CONVENTIONS if hasattr(model, "chat")]
    for way in ways:
        try:
            return way()
        except Exception as error:  # how the code says that it is not called like this
            problems.append(summary(error))
    if problems and not hf_tokenizer.chat_template:
        reasons = "; ".join(dict.fromkeys(problems))
        log.warning("Could not learn a chat format from the model's own code (%s)", reasons)
    return None


def _rounds(turns: Turns) -> tuple[str, Rounds]:
    """The last question and the rounds before it. System text leads the next question."""
    questions, answers = [""], list[str]()
    for turn in turns:
        if turn["role"] == "assistant":
            answers.append(turn["content"])
            questions.append("")
        else:
            questions[-1] += ("\n\n" if questions[-1] else "") + turn["content"]
    _require_question(turns)
    return questions[-1], list(zip(questions, answers, strict=False))


def _require_question(turns: Turns) -> None:
    if turns[-1]["role"] == "assistant":
        raise RequestError("this model's chat cannot end with an assistant turn", "messages")


def _role_tokens(tokenizer: Tokenizer) -> ChatFormat:
    hf_tokenizer = tokenizer.hf_tokenizer

    def render(turns: Turns) -> list[int | str]:
        _require_question(turns)
        turns = [{**t, "role": "observation"} if t["role"] == "tool" else t for t in turns]
        built = hf_tokenizer.build_chat_input(turns[-1]["content"], turns[:-1], turns[-1]["role"])
        return list(map(int, built["input_ids"][0]))

    stops = frozenset(hf_tokenizer.get_command(f"<|{role}|>") for role in ("user", "observation"))
    return ChatFormat("the tokenizer's build_chat_input", render, stops, tokenises=True)


def _numbered_rounds(turns: Turns) -> str:
    question, history = _rounds(turns)
    if not history:
        return question
    past = "".join(f"[Round {i}]\n问：{q}\n答：{a}\n" for i, (q, a) in enumerate(history))
    return f"{past}[Round {len(history)}]\n问：{question}\n答："


def _speaker_ids(user: int, assistant: int) -> ChatFormat:
    def render(turns: Turns) -> list[int | str]:
        parts: list[int | str] = []
        for turn in turns:
            if parts or turn["role"] != "system":
                parts.append(assistant if turn["role"] == "assistant" else user)
            parts.append(turn["content"])
        return parts if turns[-1]["role"] == "assistant" else [*parts, assistant]

    markers = ("<reserved_102>", "<reserved_103>", "<reserved_106>", "<reserved_107>")
    return ChatFormat("user and assistant ids", render, markers=markers)


def _chatml(tokenizer: Tokenizer) -> ChatFormat:
    start, end = tokenizer.hf_tokenizer.im_start_id, tokenizer.hf_tokenizer.im_end_id

    def render(turns: Turns) -> list[int | str]:
        if turns[0]["role"] != "system":
            turns = [{"role": "system", "content": "You are a helpful assistant."}, *turns]
        parts = [p for t in turns for p in (start, t["role"], "\n", t["content"], end, "\n")]
        return [*parts, start, "assistant", "\n"]

    return ChatFormat("ChatML", render, frozenset((start, end)))


class _Recorder:
    """Takes the tokenizer's place, to get the text that the model would have had tokenised."""

    def __init__(self) -> None:
        self.add_bos_token, self.bos_token = True, ""

    def __call__(self, texts: list[str], **_: object) -> str:
        return texts[0]


def _build_inputs(model: Any, tokenizer: Tokenizer) -> ChatFormat:
    def render(turns: Turns) -> str:
        return str(model.build_inputs(_Recorder(), *_rounds(turns)))

    sample = model.build_inputs(_Recorder(), _QUESTION, list(_HISTORY))
    _require_whole([sample], "", _QUESTION, _HISTORY)
    return _with_tags(ChatFormat("the model's build_inputs", render), [sample], tokenizer)


def _own_chat(model: Any, tokenizer: Tokenizer, convention: Convention) -> ChatFormat:
    chat = OwnChat(model, tokenizer.hf_tokenizer, convention)

    def parts(system: str, question: str, history: Rounds) -> list[int | str]:
        found = chat.prompt(system, question, history).parts
        _require_whole(found, system, question, history)
        return found

    sample = parts("", _QUESTION, _HISTORY)
    ids = [i for p in sample for i in ([p] if isinstance(p, int) else tokenizer.encode(p, False))]
    if ids != chat.real_ids(_QUESTION, _HISTORY):
        raise ValueError("chat() changes the ids of a text after tokenising it")
    try:
        sample, has_system = parts("Be brief.", _QUESTION, _HISTORY), True
    except Exception:
        has_system = False

    def render(turns: Turns) -> list[int | str]:
        if has_system and len(turns) > 1 and turns[0]["role"] == "system":
            return parts(turns[0]["content"], *_rounds(turns[1:]))
        return parts("", *_rounds(turns))

    stop_ids = chat.prompt("", _QUESTION, []).stop_ids
    return _with_tags(ChatFormat("the model's chat()", render, stop_ids), sample, tokenizer)


def _require_whole(parts: list[int | str], system: str, question: str, history: Rounds) -> None:
    """Old code passes over a role that it does not know, and over turns that do not fit."""
    written, at = "".join("".join(p.split()) for p in parts if isinstance(p, str)), 0
    for text in (system, *(text for texts in history for text in texts), question):
        wanted = "".join(text.split())
        if (at := written.find(wanted, at)) < 0:
            raise RequestError("the model's own chat code leaves some of them out", "messages")
        at += len(wanted)


def _with_tags(base: ChatFormat, sample: list[int | str], tokenizer: Tokenizer) -> ChatFormat:
    """The tags in a sample prompt are its control tokens, and the one after an answer ends it."""
    text = "".join(p if isinstance(p, str) else tokenizer.decode([p], True) for p in sample)
    base = replace(base, markers=tuple(dict.fromkeys(_TAG.findall(text))))
    if not (end := _TAG.match(text.rpartition(_HISTORY[-1][1])[2].lstrip())):
        return base
    ids = {token for token, name in tokenizer.special_tokens.items() if name == end[0]}
    return replace(base, stop_ids=base.stop_ids | ids, stop=() if ids else (end[0],))
