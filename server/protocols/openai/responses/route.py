"""A turn as a response, and as its events."""

import itertools
import time
from collections.abc import Iterator

from fastapi import APIRouter
from fastapi.responses import Response

from server.http.errors import reason_for, status_and_message
from server.http.exchange import CurrentExchange, Exchange
from server.http.openapi import json_body
from server.protocols.openai.responses.custom import InputReader
from server.protocols.openai.responses.request import CallableTool, Callee, ResponsesRequest, Tool
from server.protocols.turn import Block, Change, Turn, send_failure, send_turn
from worker.api import ContextError, Function, Json, Parser, PlainTextParser

router = APIRouter(tags=["openai"])

_EXAMPLE = {"input": "Name a river.", "max_output_tokens": 32}
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_STREAMS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}


@router.post("/v1/responses", openapi_extra=json_body(ResponsesRequest, _EXAMPLE))
async def responses(exchange: CurrentExchange) -> Response:
    """Stateless: each request brings the whole conversation."""
    encoder = await exchange.prepare(ResponsesRequest, _Encoder)
    if encoder.overflow:
        exchange.outcome = "refused"
        exchange.reason = reason_for(encoder.overflow)
        return send_failure(encoder, encoder.overflow)
    return await send_turn(exchange, encoder.turn, encoder, encoder.stream)


class _Encoder:
    def __init__(self, exchange: Exchange, request: ResponsesRequest) -> None:
        self._callees = request.callees()
        self._custom_input = InputReader()
        self.overflow: ContextError | None = None
        parser: Parser = PlainTextParser()
        try:
            parser = exchange.start(request.order(), request.stream).new_parser()
        except ContextError as error:
            if not request.stream:
                raise
            self.overflow = error  # Codex compacts its history only if the stream says this
        self.turn = Turn(parser, request.parallel_tool_calls is False)
        self.stream, self._numbers = request.stream, itertools.count()
        echoed = {"instructions", "max_output_tokens", "temperature", "top_p", "metadata"}
        choice = request.tool_choice
        self._fixed = {
            "id": f"resp_{exchange.id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": exchange.model,
            **request.model_dump(include={*echoed, "reasoning", "text"}),
            "tools": list(map(_echoed, request.tools)),
            "tool_choice": choice
            if isinstance(choice, str)
            else choice.model_dump(exclude_unset=True),
            "parallel_tool_calls": request.parallel_tool_calls is not False,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def whole(self) -> Json:
        turn, usage = self.turn, self.turn.usage
        cut = turn.ending == "length"
        return self._fixed | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self._item, turn.blocks)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": turn.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }

    def opening(self) -> Iterator[Json]:
        yield self._event("created", response=self._unfinished())
        yield from self.keep_alive()

    def keep_alive(self) -> Iterator[Json]:
        yield self._event("in_progress", response=self._unfinished())

    def _unfinished(self) -> Json:
        return self._fixed | {"status": "in_progress", "output": [], "usage": None}

    def events(self, change: Change) -> Iterator[Json]:
        block, is_call = change.block, change.block.kind == "call"
        if is_call and self._callee(block).is_custom:
            yield from self._custom_call_events(change)
            return
        place: Json = {"output_index": block.index, "item_id": _id(block)}
        place |= {} if is_call else {"content_index": 0}
        stream, scores = (
            _STREAMS[block.kind],
            {"logprobs": list[Json]()} if block.kind == "text" else {},
        )
        if change.what == "open":
            empty: Json = {"arguments": ""} if is_call else {"content": []}
            item = self._item(block) | empty | {"status": "in_progress"}
            yield self._event("output_item.added", output_index=block.index, item=item)
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, ""))
        elif change.what == "more":
            yield self._event(f"{stream}.delta", **place, **scores, delta=change.text)
        else:
            if is_call:
                yield self._event(f"{stream}.done", **place, arguments=block.text)
            else:
                yield self._event(f"{stream}.done", **place, **scores, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def _custom_call_events(self, change: Change) -> Iterator[Json]:
        block = change.block
        place: Json = {"output_index": block.index, "item_id": _id(block)}
        if change.what == "open":
            self._custom_input = InputReader()
            item = self._item(block) | {"input": "", "status": "in_progress"}
            yield self._event("output_item.added", output_index=block.index, item=item)
        elif change.what == "more":
            if delta := self._custom_input.feed(change.text):
                yield self._event("custom_tool_call_input.delta", **place, delta=delta)
        else:
            item = self._item(block)
            yield self._event("custom_tool_call_input.done", **place, input=item["input"])
            yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> Iterator[Json]:
        response = self.whole()
        yield self._event(response["status"], response=response)

    def failure(self, error: Exception) -> Iterator[Json]:
        status, message = status_and_message(error)
        code = "invalid_prompt" if status == 400 else "server_error"
        problem = {"code": getattr(error, "code", code), "message": message}
        response = self.whole() | {"status": "failed", "error": problem, "usage": None}
        yield self._event("failed", response=response)

    def _item(self, block: Block) -> Json:
        item = {"id": _id(block), "status": "completed" if block.whole else "incomplete"}
        if block.kind == "call":
            callee = self._callee(block)
            item |= {"call_id": f"call_{block.id}", "name": callee.name}
            if callee.namespace:
                item["namespace"] = callee.namespace
            if callee.is_custom:
                return {"type": "custom_tool_call", **item, "input": InputReader().feed(block.text)}
            return {"type": "function_call", **item, "arguments": block.text}
        content = [_part(block, block.text)]
        if block.kind == "reasoning":
            return {"type": "reasoning", **item, "summary": [], "content": content}
        return {"type": "message", **item, "role": "assistant", "content": content}

    def _callee(self, block: Block) -> Callee:
        """A model may call a tool that it was not offered, and the client then corrects it."""
        return self._callees.get(block.name, Callee(block.name))

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _id(block: Block) -> str:
    return f"{_PREFIXES[block.kind]}_{block.id}"


def _part(block: Block, text: str) -> Json:
    more: Json = {"annotations": [], "logprobs": []} if block.kind == "text" else {}
    return {"type": _STREAMS[block.kind], "text": text, **more}


def _echoed(tool: CallableTool) -> Json:
    if isinstance(tool, Tool) and tool.type == "namespace":
        members = {"description": tool.description or "", "tools": list(map(_echoed, tool.tools))}
        return {"type": "namespace", "name": tool.name, **members}
    if tool.type == "custom":
        return tool.model_dump(include={"type", "name", "description", "format"}, exclude_none=True)
    return {"type": "function", **{key: getattr(tool, key) for key in Function.model_fields}}
