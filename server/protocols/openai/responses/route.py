"""This module serves /v1/responses. Each block of the assistant's turn becomes one output item."""

import itertools
import time
from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.context import CurrentContext, RequestContext
from server.http.errors import loggable_reason, status_and_message
from server.http.openapi import json_body
from server.protocols.openai.responses.custom_tools import CustomInputParser
from server.protocols.openai.responses.request import ResponsesRequest
from server.protocols.openai.responses.tools import ToolIdentity, echo_tool, tool_identities
from server.protocols.reply import send_failed_stream, send_reply
from server.protocols.turn import AssistantTurn, BlockEvent, OutputBlock, TurnEncoder
from worker.api import ContextLengthError, Json, Parser, PlainTextParser

router = APIRouter(tags=["openai"])

_EXAMPLE = {"input": "Name a river.", "max_output_tokens": 32}
_ID_PREFIX_BY_BLOCK_KIND = {"text": "msg", "reasoning": "rs", "tool_call": "fc"}
_PART_TYPE_BY_BLOCK_KIND = {"text": "output_text", "reasoning": "reasoning_text"}
# A response repeats these fields of its request unchanged.
_ECHOED_FIELDS = {
    "instructions",
    "max_output_tokens",
    "temperature",
    "top_p",
    "metadata",
    "reasoning",
    "text",
}


@router.post("/v1/responses", openapi_extra=json_body(ResponsesRequest, _EXAMPLE))
async def responses(context: CurrentContext) -> Response:
    """Stateless: each request brings the whole conversation."""
    encoder, overflow = await context.prepare(ResponsesRequest, _submit)
    if overflow:
        context.log.outcome = "refused"
        context.log.reason = loggable_reason(overflow)
        return send_failed_stream(encoder, overflow)
    return await send_reply(context, encoder)


def _submit(
    context: RequestContext, request: ResponsesRequest
) -> tuple["_ResponsesEncoder", ContextLengthError | None]:
    """Submit the request to the engine, and return the encoder for its reply.

    If a streamed request overflows the context, that error is returned too, and not raised. Codex
    compacts its history only if it finds the error inside the stream.
    """
    tools = tool_identities(request.tools)
    try:
        prepared = context.submit(request.to_generation_request(), streamed=request.stream)
    except ContextLengthError as overflow:
        if not request.stream:
            raise
        return _ResponsesEncoder(context, request, tools, PlainTextParser()), overflow
    return _ResponsesEncoder(context, request, tools, prepared.new_parser()), None


class _ResponsesEncoder(TurnEncoder):
    """This encoder writes a turn as a response object, or as the events that build one."""

    def __init__(
        self,
        context: RequestContext,
        request: ResponsesRequest,
        tools: dict[str, ToolIdentity],
        parser: Parser,
    ) -> None:
        turn = AssistantTurn(parser, single_tool_call=request.parallel_tool_calls is False)
        super().__init__(turn, streamed=request.stream)
        self._tools = tools
        self._custom_input_parser = CustomInputParser()
        self._sequence_numbers = itertools.count()
        self._fixed_fields = _fixed_fields(context, request)

    def response_body(self) -> Json:
        response = self._fixed_fields.copy()
        if self.turn.finish_reason == "length":
            response["status"] = "incomplete"
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        else:
            response["status"] = "completed"
        response["output"] = [self._output_item(block) for block in self.turn.blocks]
        response["usage"] = self._usage()
        return response

    def start_events(self) -> Iterator[Json]:
        yield self._event("created", response=self._response_in_progress())
        yield self._event("in_progress", response=self._response_in_progress())

    def keep_alive_events(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._response_in_progress())

    def block_events(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        if block.kind != "tool_call":
            yield from self._text_events(event)
        elif self._called_tool(block).is_custom:
            yield from self._custom_call_events(event)
        else:
            yield from self._function_call_events(event)

    def end_events(self) -> Iterator[Json]:
        response = self.response_body()
        yield self._event(response["status"], response=response)

    def error_events(self, error: Exception) -> Iterator[Json]:
        status, message = status_and_message(error)
        default_code = "invalid_prompt" if status == 400 else "server_error"
        response = self.response_body()
        response["status"] = "failed"
        response["error"] = {"code": getattr(error, "code", default_code), "message": message}
        response["usage"] = None
        yield self._event("failed", response=response)

    def _text_events(self, event: BlockEvent) -> Iterator[Json]:
        """Yield the events for a block of text or reasoning, which has a single content part."""
        block = event.block
        location = _item_location(block) | {"content_index": 0}
        part_type = _PART_TYPE_BY_BLOCK_KIND[block.kind]
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if event.type == "start":
            yield self._item_added_event(block, content=[])
            yield self._event("content_part.added", **location, part=_content_part(block, ""))
        elif event.type == "delta":
            yield self._event(f"{part_type}.delta", **location, **logprobs, delta=event.text)
        else:
            text = block.text
            yield self._event(f"{part_type}.done", **location, **logprobs, text=text)
            yield self._event("content_part.done", **location, part=_content_part(block, text))
            yield self._item_done_event(block, self._output_item(block))

    def _function_call_events(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        location = _item_location(block)
        if event.type == "start":
            yield self._item_added_event(block, arguments="")
        elif event.type == "delta":
            yield self._event("function_call_arguments.delta", **location, delta=event.text)
        else:
            yield self._event("function_call_arguments.done", **location, arguments=block.text)
            yield self._item_done_event(block, self._output_item(block))

    def _custom_call_events(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        location = _item_location(block)
        if event.type == "start":
            self._custom_input_parser = CustomInputParser()
            yield self._item_added_event(block, input="")
        elif event.type == "delta":
            if delta := self._custom_input_parser.feed(event.text):
                yield self._event("custom_tool_call_input.delta", **location, delta=delta)
        else:
            item = self._output_item(block)
            yield self._event("custom_tool_call_input.done", **location, input=item["input"])
            yield self._item_done_event(block, item)

    def _item_added_event(self, block: OutputBlock, **empty_fields: object) -> Json:
        """Return the event that announces an item, with the fields that deltas will fill empty."""
        item = {**self._output_item(block), **empty_fields, "status": "in_progress"}
        return self._event("output_item.added", output_index=block.index, item=item)

    def _item_done_event(self, block: OutputBlock, item: Json) -> Json:
        return self._event("output_item.done", output_index=block.index, item=item)

    def _event(self, name: str, **fields: object) -> Json:
        sequence_number = next(self._sequence_numbers)
        return {"type": f"response.{name}", "sequence_number": sequence_number, **fields}

    def _response_in_progress(self) -> Json:
        return self._fixed_fields | {"status": "in_progress", "output": [], "usage": None}

    def _output_item(self, block: OutputBlock) -> Json:
        item = {"id": _item_id(block), "status": "completed" if block.is_complete else "incomplete"}
        if block.kind == "text":
            content = [_content_part(block, block.text)]
            return {"type": "message", **item, "role": "assistant", "content": content}
        if block.kind == "reasoning":
            content = [_content_part(block, block.text)]
            return {"type": "reasoning", **item, "summary": [], "content": content}

        tool = self._called_tool(block)
        item["call_id"] = f"call_{block.id}"
        item["name"] = tool.name
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            custom_input = CustomInputParser().feed(block.text)
            return {"type": "custom_tool_call", **item, "input": custom_input}
        return {"type": "function_call", **item, "arguments": block.text}

    def _called_tool(self, block: OutputBlock) -> ToolIdentity:
        """Return the tool that a block calls.

        A model may call a tool that it was not offered. The call is passed on as it is, so that
        the client can correct the model.
        """
        return self._tools.get(block.tool_name, ToolIdentity(block.tool_name))

    def _usage(self) -> Json:
        usage = self.turn.usage
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.turn.num_reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _fixed_fields(context: RequestContext, request: ResponsesRequest) -> Json:
    """Return the fields of the response object that are known before anything is generated."""
    tool_choice: str | Json
    if isinstance(request.tool_choice, str):
        tool_choice = request.tool_choice
    else:
        tool_choice = request.tool_choice.model_dump(exclude_unset=True)
    return {
        "id": f"resp_{context.response_id}",
        "object": "response",
        "created_at": int(time.time()),
        "model": context.model_name,
        **request.model_dump(include=_ECHOED_FIELDS),
        "tools": [echo_tool(tool) for tool in request.tools],
        "tool_choice": tool_choice,
        "parallel_tool_calls": request.parallel_tool_calls is not False,
        "store": False,
        "error": None,
        "incomplete_details": None,
    }


def _item_id(block: OutputBlock) -> str:
    return f"{_ID_PREFIX_BY_BLOCK_KIND[block.kind]}_{block.id}"


def _item_location(block: OutputBlock) -> Json:
    """Return the fields by which an event says which output item it belongs to."""
    return {"output_index": block.index, "item_id": _item_id(block)}


def _content_part(block: OutputBlock, text: str) -> Json:
    part: Json = {"type": _PART_TYPE_BY_BLOCK_KIND[block.kind], "text": text}
    if block.kind == "text":
        part["annotations"] = []
        part["logprobs"] = []
    return part
