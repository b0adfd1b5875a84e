"""Every HTTP request passes through this middleware before it reaches its route."""

import asyncio

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.http.access import check_access
from server.http.context import SCOPE_KEY, RequestContext
from server.http.errors import error_response, loggable_reason
from server.http.state import ServerState


class _ResponseSender:
    """This wrapper of ASGI's `send` adds the request's id, and tracks how much has been sent."""

    def __init__(self, send: Send, context: RequestContext) -> None:
        self.has_started = False
        self.has_finished = False
        self._send = send
        self._context = context

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.has_started = True
            self._context.log.status = message["status"]
            id_header = (b"x-request-id", self._context.request_id.encode())
            message["headers"] = [*message["headers"], id_header]
        else:
            self.has_finished = not message.get("more_body")
        await self._send(message)


class RequestMiddleware:
    """This middleware checks access, receives the body, and ends a request's work with the request.

    Starlette never cancels a non-streaming handler whose client has left, and may skip a stream's
    `finally`. So disconnects are detected here, in plain ASGI, for all routes alike.
    """

    def __init__(self, app: ASGIApp, state: ServerState) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return

        headers = Headers(scope=scope)
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        context = RequestContext(
            self._state,
            receive,
            method=scope["method"],
            path=path,
            client_request_id=headers.get("x-request-id", ""),
        )
        scope[SCOPE_KEY] = context
        sender = _ResponseSender(send, context)

        self._state.open_requests += 1
        try:
            check_access(self._state.settings, path, headers)
            await context.body_reader.read(headers)
            await self._run_until_disconnect(scope, receive, sender)
        except ClientDisconnect:
            pass
        except Exception as error:
            if sender.has_started:
                raise
            await _send_error(context, sender, path, error)
        finally:
            if not sender.has_finished:
                context.log.outcome = "disconnected"
            try:
                context.close()
            finally:
                # This comes last, so that a server with no open request has written every log line.
                self._state.open_requests -= 1

    async def _run_until_disconnect(
        self, scope: Scope, receive: Receive, sender: _ResponseSender
    ) -> None:
        """Run the route. If the client leaves first, cancel it and raise `ClientDisconnect`."""

        async def cancel_on_disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not sender.has_finished:
                cancel_scope.reschedule(0)  # A deadline in the past cancels the route at once.

        try:
            async with asyncio.timeout(None) as cancel_scope:
                watcher = asyncio.create_task(cancel_on_disconnect())
                try:
                    await self._app(scope, _receive_nothing, sender)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if cancel_scope.expired():
                raise ClientDisconnect from None
            raise


async def _receive_nothing() -> Message:
    """Wait forever. Routes get this as `receive`, since the middleware reads every real message."""
    return await asyncio.Future()


async def _send_error(
    context: RequestContext, sender: _ResponseSender, path: str, error: Exception
) -> None:
    """Send an error response, and end it only once the client has stopped uploading."""
    response = error_response(path, error)
    context.log.reason = loggable_reason(error)
    status = response.status_code
    await sender({"type": "http.response.start", "status": status, "headers": response.raw_headers})
    await sender({"type": "http.response.body", "body": response.body, "more_body": True})
    await context.body_reader.discard_remainder()
    await sender({"type": "http.response.body"})
