"""Chat for models from before chat templates: what each family's own `chat()` builds.

A format is recognised by what the checkpoint's code offers, and calls that code where it can.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from worker.errors import RequestError
from worker.intake.codec import Codec

Turns = list[dict[str, Any]]


@dataclass(frozen=True)
class ChatFormat:
    """`render` gives text, to which the tokenizer adds its special tokens, or ids and texts."""

    name: str
    render: Callable[[Turns], str | list[int | str]]
    stop_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()  # control tokens that are not special tokens
    tokenises: bool = False  # by itself, reading all of a message as text


def find_chat_format(model: Any, codec: Codec, settings: dict[str, Any]) -> ChatFormat | None:
    """`settings` is the generation config."""
    tokenizer = codec.tokenizer
    if hasattr(tokenizer, "build_chat_input"):
        return _role_tokens(codec)
    if hasattr(tokenizer, "build_prompt"):
        return ChatFormat(
            "the tokenizer's build_prompt", lambda t: tokenizer.build_prompt(*_rounds(t))
        )
    if hasattr(tokenizer, "gmask_token_id"):
        return ChatFormat("numbered rounds", _numbered_rounds, markers=("[gMASK]", "[MASK]"))
    if "user_token_id" in settings and "assistant_token_id" in settings:
        return _speaker_ids(settings["user_token_id"], settings["assistant_token_id"])
    if settings.get("chat_format") == "chatml" and hasattr(tokenizer, "im_start_id"):
        return _chatml(codec)
    if hasattr(model, "build_inputs"):
        return _build_inputs(model)
    return None


def _rounds(turns: Turns) -> tuple[str, list[tuple[str, str]]]:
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


def _role_tokens(codec: Codec) -> ChatFormat:
    tokenizer = codec.tokenizer

    def render(turns: Turns) -> list[int | str]:
        _require_question(turns)
        turns = [{**t, "role": "observation"} if t["role"] == "tool" else t for t in turns]
        built = tokenizer.build_chat_input(turns[-1]["content"], turns[:-1], turns[-1]["role"])
        return list(map(int, built["input_ids"][0]))

    stops = frozenset(tokenizer.get_command(f"<|{role}|>") for role in ("user", "observation"))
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


def _chatml(codec: Codec) -> ChatFormat:
    start, end = codec.tokenizer.im_start_id, codec.tokenizer.im_end_id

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


def _build_inputs(model: Any) -> ChatFormat:
    def render(turns: Turns) -> str:
        return str(model.build_inputs(_Recorder(), *_rounds(turns)))

    markers = ("<eoh>", "<eoa>", "<|User|>", "<|Bot|>")
    return ChatFormat("the model's build_inputs", render, stop=("<eoa>",), markers=markers)
