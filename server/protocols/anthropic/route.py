"""This module serves /v1/messages. Each block of the assistant's turn becomes one content block."""

from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import JSONResponse, Response
from pydantic_core import from_json

from server.http.context import CurrentContext, RequestContext
from server.http.errors import anthropic_error
from server.http.limits import check_message_count, check_tokenize_size
from server.http.openapi import json_body
from server.protocols.anthropic.request import CountRequest, MessagesRequest
from server.protocols.reply import send_reply
from server.protocols.turn import AssistantTurn, BlockEvent, OutputBlock, TurnEncoder
from worker.api import Json, PreparedRequest

router = APIRouter(tags=["anthropic"])

_EXAMPLE = {"messages": [{"role": "user", "content": "Name a river."}], "max_tokens": 32}


@router.post("/v1/messages", openapi_extra=json_body(MessagesRequest, _EXAMPLE))
async def messages(context: CurrentContext) -> Response:
    encoder = await context.prepare(MessagesRequest, _submit)
    return await send_reply(context, encoder)


@router.post("/v1/messages/count_tokens", openapi_extra=json_body(CountRequest, _EXAMPLE))
async def count_tokens(context: CurrentContext) -> Response:
    num_tokens = await context.prepare(CountRequest, _count_prompt_tokens)
    return JSONResponse({"input_tokens": num_tokens})


def _submit(context: RequestContext, request: MessagesRequest) -> "_MessagesEncoder":
    """Submit the request to the engine, and return the encoder for its reply."""
    prepared = context.submit(request.to_generation_request(), streamed=request.stream)
    return _MessagesEncoder(context, request, prepared)


def _count_prompt_tokens(context: RequestContext, request: CountRequest) -> int:
    settings = context.state.settings
    check_tokenize_size(settings, request, "messages")
    conversation = request.to_conversation()
    check_message_count(settings, conversation.messages, "messages")
    return len(context.engine_client.tokenize(conversation, limits=context.limits()))


class _MessagesEncoder(TurnEncoder):
    """This encoder writes a turn as a message object, or as the events that build one."""

    def __init__(
        self, context: RequestContext, request: MessagesRequest, prepared: PreparedRequest
    ) -> None:
        turn = AssistantTurn(
            prepared.new_parser(),
            single_tool_call=bool(request.tool_choice.disable_parallel_tool_use),
            keeps_text=not request.stream,
        )
        super().__init__(turn, streamed=request.stream)
        self._context = context
        self._request = request
        self._prompt_tokens = len(prepared.prompts[0])

    def response_body(self) -> Json:
        content = []
        for block in self.turn.blocks:
            text = "" if self._is_hidden(block) else block.text
            content.append(_content_block(block, text))
        return {
            "id": f"msg_{self._context.response_id}",
            "type": "message",
            "role": "assistant",
            "model": self._context.model_name,
            "content": content,
            **self._stop_fields(),
            "usage": self._usage(),
        }

    def start_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.response_body()}

    def block_events(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        if event.type == "start":
            empty = _content_block(block, "")
            yield {"type": "content_block_start", "index": block.index, "content_block": empty}
        elif event.type == "stop":
            yield {"type": "content_block_stop", "index": block.index}
        elif not self._is_hidden(block):
            delta = _content_delta(block, event.text)
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}

    def keep_alive_events(self) -> Iterator[Json]:
        yield {"type": "ping"}

    def end_events(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._stop_fields(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def error_events(self, error: Exception) -> Iterator[Json]:
        yield anthropic_error(error)

    def _is_hidden(self, block: OutputBlock) -> bool:
        """Return True for reasoning that the client does not want. Its block is sent empty."""
        return block.kind == "reasoning" and self._request.thinking.display != "summarized"

    def _stop_fields(self) -> Json:
        """Return `stop_reason` and `stop_sequence`. Both are null until the turn has finished."""
        turn = self.turn
        if turn.finish_reason == "stop" and turn.stop_string in self._request.stop:
            stop_sequence = turn.stop_string
        else:
            stop_sequence = None
        return {"stop_reason": self._stop_reason(stop_sequence), "stop_sequence": stop_sequence}

    def _stop_reason(self, stop_sequence: str | None) -> str | None:
        turn = self.turn
        if turn.finish_reason is None:
            return None
        if turn.finish_reason == "tool_calls":
            return "tool_use"
        if turn.finish_reason == "stop":
            return "stop_sequence" if stop_sequence else "end_turn"
        context_length = self._context.model.worker.info.context_length
        context_is_full = self._prompt_tokens + turn.num_tokens >= context_length
        if context_is_full and turn.num_tokens != self._request.max_tokens:
            return "model_context_window_exceeded"
        return "max_tokens"

    def _usage(self) -> Json:
        cached_tokens = self.turn.usage.cached_tokens
        return {
            "input_tokens": self._prompt_tokens - cached_tokens,
            "cache_read_input_tokens": cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.turn.num_tokens,
        }


def _content_block(block: OutputBlock, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": ""}
    return {
        "type": "tool_use",
        "id": f"toolu_{block.id}",
        "name": block.tool_name,
        "input": _parse_arguments(text),
    }


def _content_delta(block: OutputBlock, text: str) -> Json:
    if block.kind == "text":
        return {"type": "text_delta", "text": text}
    if block.kind == "reasoning":
        return {"type": "thinking_delta", "thinking": text}
    return {"type": "input_json_delta", "partial_json": text}


def _parse_arguments(text: str) -> object:
    """Parse a call's arguments. A truncated call gives as much as a client makes of its stream."""
    try:
        return from_json(text or "{}", allow_partial=True)
    except ValueError:
        return {}
