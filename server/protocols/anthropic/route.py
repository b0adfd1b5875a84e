"""/v1/messages: a turn as a message, and as its events."""

from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic_core import from_json

from server.http.errors import anthropic_error
from server.http.exchange import CurrentExchange, Exchange
from server.http.limits import require_few_messages, require_little_text
from server.http.openapi import json_body
from server.protocols.anthropic.request import CountRequest, MessagesRequest
from server.protocols.turn import Block, Change, Turn, send_turn
from worker.api import Json

router = APIRouter(tags=["anthropic"])

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}
_DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages", openapi_extra=json_body(MessagesRequest, _EXAMPLE))
async def messages(exchange: CurrentExchange) -> Response:
    encoder = await exchange.prepare(MessagesRequest, _Encoder)
    return await send_turn(exchange, encoder.turn, encoder, encoder.request.stream)


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(CountRequest, _EXAMPLE))
async def count_tokens(exchange: CurrentExchange) -> Response:
    return JSONResponse({"input_tokens": await exchange.prepare(CountRequest, _count)})


def _count(exchange: Exchange, request: CountRequest) -> int:
    require_little_text(exchange.state.settings, request, "messages")
    chat = request.conversation()
    require_few_messages(exchange.state.settings, chat.messages, "messages")
    return len(exchange.client.tokenize(chat))


class _Encoder:
    def __init__(self, exchange: Exchange, request: MessagesRequest) -> None:
        prepared = exchange.start(request.order(), request.stream)
        one_call = bool(request.tool_choice.disable_parallel_tool_use)
        self.turn = Turn(prepared.new_parser(), one_call, keeps_text=not request.stream)
        self.request, self._exchange = request, exchange
        self._prompt_tokens = len(prepared.prompts[0])
        self._hidden = None if request.thinking.display == "summarized" else "reasoning"

    def whole(self) -> Json:
        blocks = self.turn.blocks
        return {
            "id": f"msg_{self._exchange.id}",
            "type": "message",
            "role": "assistant",
            "model": self._exchange.model,
            "content": [_content(b, "" if b.kind == self._hidden else b.text) for b in blocks],
            **self._ending(),
            "usage": self._usage(),
        }

    def opening(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.whole()}

    def events(self, change: Change) -> Iterator[Json]:
        block, (kind, key) = change.block, _DELTAS[change.block.kind]
        place = {"index": block.index}
        if change.what == "open":
            yield {"type": "content_block_start", **place, "content_block": _content(block, "")}
        elif change.what == "close":
            yield {"type": "content_block_stop", **place}
        elif block.kind != self._hidden:
            yield {
                "type": "content_block_delta",
                **place,
                "delta": {"type": kind, key: change.text},
            }

    def keep_alive(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def closing(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def failure(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(error)

    def _ending(self) -> Json:
        turn = self.turn
        stop = turn.stop if turn.ending == "stop" and turn.stop in self.request.stop else None
        is_full = self._prompt_tokens + turn.tokens >= self._exchange.state.info.context_length
        cut_short = is_full and turn.tokens != self.request.max_tokens
        reasons = {
            "stop": "stop_sequence" if stop else "end_turn",
            "length": "model_context_window_exceeded" if cut_short else "max_tokens",
            "calls": "tool_use",
        }
        return {"stop_reason": turn.ending and reasons[turn.ending], "stop_sequence": stop}

    def _usage(self) -> Json:
        cached = self.turn.usage.cached_tokens
        return {
            "input_tokens": self._prompt_tokens - cached,
            "cache_read_input_tokens": cached,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.turn.tokens,
        }


def _content(block: Block, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    try:  # of a call that was cut off, as much as a client makes of the stream
        arguments = from_json(text or "{}", allow_partial=True)
    except ValueError:
        arguments = {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
