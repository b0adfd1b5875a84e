"""Every chat protocol sees an assistant's turn as a list of blocks that start, grow and stop.

A block is a run of text, a run of reasoning, or one tool call. At most one block is open at a time.
"""

import uuid
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from server.protocols.reply import ReplyEncoder
from streaming import TokenEvent, Usage
from worker.api import (
    ArgumentsDelta,
    Delta,
    Json,
    Parser,
    ReasoningDelta,
    ToolCallEnd,
    ToolCallStart,
)

BlockKind = Literal["text", "reasoning", "tool_call"]


def _new_block_id() -> str:
    return uuid.uuid4().hex[:24]


@dataclass(eq=False)
class OutputBlock:
    """A block is one part of a turn. The text of a tool call is its arguments, as JSON."""

    kind: BlockKind
    index: int  # This is the block's position in the turn.
    tool_name: str = ""
    parts: list[str] = field(default_factory=list)
    is_complete: bool = True  # This is False if the block was cut off, or is a malformed call.
    id: str = field(default_factory=_new_block_id)

    @property
    def text(self) -> str:
        return "".join(self.parts)


@dataclass(frozen=True)
class BlockEvent:
    """A block event says that a block has started, has grown by `text`, or has stopped."""

    type: Literal["start", "delta", "stop"]
    block: OutputBlock
    text: str = ""


class AssistantTurn:
    """A turn builds blocks from the tokens of one sequence."""

    def __init__(self, parser: Parser, *, single_tool_call: bool, keeps_text: bool = True) -> None:
        """Start an empty turn.

        With `single_tool_call`, any call after the first complete one is dropped. Without
        `keeps_text` the blocks stay empty, which saves memory in a stream that never repeats them.
        """
        self.blocks: list[OutputBlock] = []
        self.tool_calls: list[OutputBlock] = []
        self.num_tokens = 0
        self.num_reasoning_tokens = 0
        # The last token sets these three.
        self.usage = Usage(0, 0)
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        self.stop_string: str | None = None

        self._parser = parser
        self._single_tool_call = single_tool_call
        self._keeps_text = keeps_text
        self._open_block: OutputBlock | None = None

    def feed(self, token: TokenEvent) -> list[BlockEvent]:
        """Add a token, and return what it does to the blocks."""
        is_truncated = token.finish_reason == "length"
        deltas = self._parser.feed(token.text)
        if token.finish_reason:
            deltas += self._parser.finish(is_truncated)
        events: list[BlockEvent] = []
        for delta in deltas:
            events.extend(self._apply_delta(delta))

        self.num_tokens += 1
        if self._is_open("reasoning"):
            self.num_reasoning_tokens += 1

        if token.finish_reason and token.usage:
            events.extend(self._stop_block(is_complete=not is_truncated))
            self.usage = token.usage
            self.stop_string = token.stop
            if token.finish_reason == "stop" and self._has_complete_tool_call():
                self.finish_reason = "tool_calls"
            else:
                self.finish_reason = token.finish_reason
        return events

    def _apply_delta(self, delta: Delta) -> Iterator[BlockEvent]:
        if isinstance(delta, ToolCallStart):
            yield from self._stop_block()
            if not (self._single_tool_call and self._has_complete_tool_call()):
                yield self._start_block("tool_call", delta.name)
        elif isinstance(delta, ToolCallEnd):
            yield from self._stop_block(is_complete=delta.is_complete)
        elif isinstance(delta, ArgumentsDelta):
            yield from self._append_text(delta)
        else:
            kind: BlockKind = "reasoning" if isinstance(delta, ReasoningDelta) else "text"
            if not self._is_open(kind):
                yield from self._stop_block()
                yield self._start_block(kind)
            yield from self._append_text(delta)

    def _start_block(self, kind: BlockKind, tool_name: str = "") -> BlockEvent:
        block = OutputBlock(kind, len(self.blocks), tool_name)
        self._open_block = block
        self.blocks.append(block)
        if kind == "tool_call":
            self.tool_calls.append(block)
        return BlockEvent("start", block)

    def _append_text(self, text: str) -> Iterator[BlockEvent]:
        block = self._open_block
        if block is None:  # The text is the arguments of a call that was dropped.
            return
        if self._keeps_text:
            block.parts.append(text)
        yield BlockEvent("delta", block, text)

    def _stop_block(self, *, is_complete: bool = True) -> Iterator[BlockEvent]:
        block = self._open_block
        if block is None:
            return
        block.is_complete = is_complete
        self._open_block = None
        yield BlockEvent("stop", block)

    def _is_open(self, kind: BlockKind) -> bool:
        return self._open_block is not None and self._open_block.kind == kind

    def _has_complete_tool_call(self) -> bool:
        return any(call.is_complete for call in self.tool_calls)


class TurnEncoder(ReplyEncoder):
    """This is the base for protocols whose reply is a single turn: Messages and Responses."""

    names_events = True
    sends_keep_alive_events = True

    def __init__(self, turn: AssistantTurn, *, streamed: bool) -> None:
        super().__init__(streamed=streamed)
        self.turn = turn

    def add_token(self, index: int, token: TokenEvent) -> None:
        self.turn.feed(token)

    def token_events(self, index: int, token: TokenEvent) -> Iterator[Json]:
        for event in self.turn.feed(token):
            yield from self.block_events(event)

    @abstractmethod
    def block_events(self, event: BlockEvent) -> Iterable[Json]:
        """Return the protocol's events for the start, growth or stop of a block."""
