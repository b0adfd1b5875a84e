"""The middleware that every request passes: access, the body, and the end of its work."""

import asyncio
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from server.http.access import require_access
from server.http.errors import error_response, reason_for
from server.http.exchange import Exchange
from server.http.state import State


class Gate:
    """Ties a request's work to its connection.

    Starlette never cancels an unstreamed handler whose client has left, and may skip a stream's
    `finally`. So the watching is done here, for all routes alike, in plain ASGI.
    """

    def __init__(self, app: ASGIApp, state: State) -> None:
        self._app = app
        self._state = state

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        exchange = Exchange(self._state, receive, headers.get("x-request-id", ""))
        scope["tokenwell.exchange"] = exchange
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        started = finished = False

        async def send_marked(message: Message) -> None:
            nonlocal started, finished
            if message["type"] == "http.response.start":
                started, exchange.status = True, message["status"]
                own = (b"x-request-id", exchange.request_id.encode())
                message["headers"] = [*message["headers"], own]
            else:
                finished = not message.get("more_body")
            await send(message)

        self._state.open_requests += 1
        try:
            require_access(self._state.settings, path, headers)
            await exchange.upload.read(headers)
            await self._run_while_connected(scope, receive, send_marked, lambda: finished)
        except ClientDisconnect:
            pass
        except Exception as error:
            if started:
                raise
            response, exchange.reason = error_response(path, error), reason_for(error)
            head = {"status": response.status_code, "headers": response.raw_headers}
            await send_marked({"type": "http.response.start", **head})
            await send({"type": "http.response.body", "body": response.body, "more_body": True})
            await exchange.upload.discard_the_rest()
            await send_marked({"type": "http.response.body"})
        finally:
            if not finished:
                exchange.outcome = "disconnected"
            try:
                exchange.close(scope["method"], path)
            finally:  # last, so that a server with none open has written every line
                self._state.open_requests -= 1

    async def _run_while_connected(
        self, scope: Scope, receive: Receive, send: Send, finished: Callable[[], bool]
    ) -> None:
        async def never() -> Message:
            return await asyncio.Future()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            if not finished():
                limit.reschedule(0)

        try:
            async with asyncio.timeout(None) as limit:
                watcher = asyncio.create_task(watch())
                try:
                    await self._app(scope, never, send)
                finally:
                    watcher.cancel()
        except TimeoutError:
            if limit.expired():
                raise ClientDisconnect from None
            raise
