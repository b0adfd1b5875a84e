"""This module reads a batch's input file, and writes its output so that a run can resume."""

import hashlib
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, Self

import httpx
from filelock import FileLock, Timeout

from worker.api import Json, TokenwellError

_ROUTES = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/v1/embeddings", "/v1/rerank"),
)
_ID_PREFIX = "batch_req_"
_SYNC_SECONDS = 1  # A crash of the machine loses at most so much work. A kill loses none.


class BatchLine(NamedTuple):
    """This is one request, or else the reason why a line is none."""

    id: str  # It depends on the line's text, so an edited line is never taken for a finished one.
    number: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    problem: str | None = None


def read_lines(path: Path) -> Iterator[BatchLine]:
    """Yield each line that is not blank."""
    seen_custom_ids: set[str] = set()
    try:
        if path.exists() and not path.is_file():
            raise TokenwellError(f"{path} must be a regular file, because it is read twice.")
        with path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        with path.open(encoding=encoding, errors="surrogateescape") as file:
            for number, text in enumerate(file, start=1):
                if text.strip():
                    yield _parse_line(number, text.strip(), seen_custom_ids)
    except OSError as error:
        raise TokenwellError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise TokenwellError(f"Cannot read {path}: {error}.") from None


def _parse_line(number: int, text: str, seen_custom_ids: set[str]) -> BatchLine:
    digest = hashlib.sha256(f"{number} {text}".encode(errors="surrogatepass")).hexdigest()
    line = BatchLine(_ID_PREFIX + digest[:24], number)
    try:
        request = json.loads(text.encode())
    except UnicodeError:
        return line._replace(problem="It is not valid UTF-8.")
    except (ValueError, RecursionError) as error:
        return line._replace(problem=f"It is not valid JSON: {error}.")
    if not isinstance(request, dict) or not isinstance(request.get("custom_id"), str):
        return line._replace(problem="It must be an object with a custom_id that is a string.")

    custom_id = request["custom_id"]
    is_repeated = custom_id in seen_custom_ids
    seen_custom_ids.add(custom_id)
    line = line._replace(custom_id=custom_id)
    if is_repeated:
        return line._replace(problem="An earlier line has the same custom_id.")
    if request.get("method", "POST") != "POST" or request.get("url") not in _ROUTES:
        return line._replace(problem=f"It must POST to a url among {', '.join(_ROUTES)}.")
    body = request.get("body")
    if not isinstance(body, dict) or body.get("stream"):
        return line._replace(problem="Its body must be an object that does not ask for a stream.")
    return line._replace(url=request["url"], body=json.dumps(body).encode())


class BatchOutputFile:
    """The output is also the record of what is done: each result is one whole line of it."""

    def __init__(self, path: Path, input_path: Path, line_ids: set[str]) -> None:
        self.done_ids: set[str] = set()
        self.num_failed = 0
        self._path = path
        self._input_path = input_path
        self._line_ids = line_ids
        self._lock = FileLock(f"{path}.lock", timeout=0)
        self._synced_at = time.monotonic()

    def __enter__(self) -> Self:
        try:
            self._lock.acquire()
            self._file = self._path.open("a+b")
            self._read_earlier_results()
        except Timeout:
            raise TokenwellError(f"Another process is writing {self._path}.") from None
        except OSError as error:
            raise TokenwellError(f"Cannot write {self._path}: {error.strerror}.") from None
        return self

    def __exit__(self, *_: object) -> None:
        os.fsync(self._file.fileno())
        self._file.close()
        self._lock.release()

    def write_response(self, line: BatchLine, response: httpx.Response) -> None:
        summary = {
            "status_code": response.status_code,
            "request_id": response.headers["x-request-id"],
            "body": response.json(),
        }
        error = None
        if response.is_error:
            details = response.json()["error"]
            error = {"code": details.get("code") or details["type"], "message": details["message"]}
        self._append(line, summary, error)

    def write_error(self, line: BatchLine, problem: str) -> None:
        self._append(
            line, None, {"code": "invalid_line", "message": f"Line {line.number}: {problem}"}
        )

    def _append(self, line: BatchLine, response: Json | None, error: Json | None) -> None:
        result = {"id": line.id, "custom_id": line.custom_id, "response": response, "error": error}
        try:
            self._file.write(json.dumps(result).encode() + b"\n")
            self._file.flush()
            if time.monotonic() - self._synced_at > _SYNC_SECONDS:
                os.fsync(self._file.fileno())
                self._synced_at = time.monotonic()
        except OSError as failure:
            raise TokenwellError(f"Cannot write {self._path}: {failure.strerror}.") from None
        self._count(result)

    def _count(self, result: Json) -> None:
        self.done_ids.add(result["id"])
        self.num_failed += result["error"] is not None

    def _read_earlier_results(self) -> None:
        """Note the finished lines, and cut off one that a kill has left unfinished."""
        line_start = f'{{"id": "{_ID_PREFIX}'.encode()
        self._file.seek(0)
        whole_bytes = 0
        for text in self._file:
            is_ours = text[: len(line_start)] == line_start[: len(text)]
            if is_ours and not text.endswith(b"\n"):
                break
            try:
                result = json.loads(text) if is_ours else {}
            except ValueError:
                result = {}
            if result.get("id") not in self._line_ids:
                raise TokenwellError(
                    f"{self._path} holds something else than results of {self._input_path} as it "
                    "is now. Name another --output, or delete it to start again."
                )
            self._count(result)
            whole_bytes += len(text)
        self._file.truncate(whole_bytes)
