"""`tokenwell batch` runs a file in OpenAI's batch format through the server's own routes."""

import asyncio
import logging
import sys
from collections.abc import Iterator
from typing import NoReturn

import httpx
from tqdm import tqdm

from server.app import create_app
from server.commands.batch_files import BatchLine, BatchOutputFile, read_lines
from server.commands.loading import load_workers
from server.http.state import ServerState
from server.settings import BatchSettings
from worker.api import TokenwellError

_RETRY_SECONDS = 0.1


def run_batch(settings: BatchSettings) -> int:
    """Answer each line that the output file has no answer to yet."""
    line_ids = {line.id for line in read_lines(settings.input)}
    with BatchOutputFile(settings.output, settings.input, line_ids) as output:
        if output.done_ids != line_ids:
            # A line of log for each request would only bury the progress bar.
            logging.getLogger("server.requests").setLevel(logging.WARNING)
            logging.getLogger("httpx").setLevel(logging.WARNING)
            settings = settings.model_copy(update={"api_key": None})
            state = ServerState(load_workers(settings), settings)
            with tqdm(total=len(line_ids), initial=len(output.done_ids), unit="request") as bar:
                asyncio.run(_run_all(state, read_lines(settings.input), output, bar))
        print(
            f"{settings.output} has all {len(line_ids)} results, of which {output.num_failed} "
            "are errors.",
            file=sys.stderr,
        )
    return 0


async def _run_all(
    state: ServerState, lines: Iterator[BatchLine], output: BatchOutputFile, bar: "tqdm[NoReturn]"
) -> None:
    transport = httpx.ASGITransport(create_app(state))

    async def work(client: httpx.AsyncClient) -> None:
        for line in lines:
            if line.id not in output.done_ids:
                await _run_line(state, client, line, output)
                bar.update()

    async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
        # Twice a batch keeps the engine full while some requests are being prepared.
        await asyncio.gather(*(work(client) for _ in range(2 * state.settings.max_batch_size)))


async def _run_line(
    state: ServerState, client: httpx.AsyncClient, line: BatchLine, output: BatchOutputFile
) -> None:
    if line.problem:
        output.write_error(line, line.problem)
        return
    response = await client.post(line.url, content=line.body)
    while response.status_code == httpx.codes.TOO_MANY_REQUESTS:
        await asyncio.sleep(_RETRY_SECONDS)
        response = await client.post(line.url, content=line.body)
    # The line is not at fault if the engine has died, so the next run must try it again.
    if response.is_server_error and (reason := state.health_error()):
        raise TokenwellError(f"{reason} Run the same command again to resume.")
    output.write_response(line, response)
