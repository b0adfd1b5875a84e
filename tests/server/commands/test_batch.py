"""`tokenwell batch` answers each line once, whatever happens to the process."""

import json
import subprocess

import pytest

from server.commands.batch_files import BatchOutputFile, read_lines
from tests.live import command
from tests.support import PATIENCE, ROOT, wait_for
from worker import TokenwellError

NUM_REQUESTS = 60


def request_line(custom_id, url="/v1/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body})


def results_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.slow
def test_a_killed_job_resumes_with_nothing_lost_or_done_twice(small_llama, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    body = {"prompt": "The well", "max_tokens": 200, "ignore_eos": True, "temperature": 0}
    lines = [request_line(f"good-{index}", **body) for index in range(NUM_REQUESTS)]
    causes_by_line = {
        "{not json": "Line 61: It is not valid JSON",
        request_line("good-0", **body): "same custom_id",
        request_line("streamed", stream=True, **body): "stream",
        request_line("elsewhere", "/metrics"): "url among",
        request_line("refused", prompt="a", temperature=-1): "temperature",
    }
    source.write_text("\n".join([*lines, *causes_by_line]))
    arguments = command("batch", small_llama, "--input", source, "--output", output)
    arguments += ["--max-batch-size", "2", "--device", "cpu"]

    with subprocess.Popen(arguments, cwd=ROOT, stderr=subprocess.DEVNULL) as child:
        try:
            wait_for(lambda: output.exists() and output.read_text().count("\n") >= 3)
        finally:
            child.kill()
    finished = output.read_text().rpartition("\n")[0] + "\n"
    assert finished.count("\n") < NUM_REQUESTS
    output.write_text(finished + finished[:40])  # The kill came in the middle of a line.
    run = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE)

    assert run.returncode == 0, run.stderr
    assert "65/65" in run.stderr
    assert output.read_text().startswith(finished)
    good = [result for result in results_in(output) if result["error"] is None]
    assert sorted(each["custom_id"] for each in good) == sorted(
        f"good-{index}" for index in range(NUM_REQUESTS)
    )
    assert len({each["response"]["body"]["choices"][0]["text"] for each in good}) == 1
    errors = [result["error"]["message"] for result in results_in(output) if result["error"]]
    assert len(errors) == len(causes_by_line)
    for cause in causes_by_line.values():
        assert any(cause in error for error in errors), cause


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows_is_read_as_a_clean_one(tmp_path, encoding):
    text = '{"custom_id": "é\u2028", "url": "/v1/embeddings", "body": {"input": "北京"}}\n\n'
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    [line] = read_lines(tmp_path / "clean")
    assert line.problem is None
    assert list(read_lines(tmp_path / "saved")) == [line]


@pytest.mark.parametrize("text", ["notes", "notes\n", '{"id": "batch_req_of_another_job"}\n'])
def test_an_output_file_that_holds_something_else_is_left_alone(tmp_path, text):
    output = tmp_path / "out.jsonl"
    output.write_text(text)
    with (
        pytest.raises(TokenwellError, match="another --output"),
        BatchOutputFile(output, output, set()),
    ):
        pass
    assert output.read_text() == text


def test_two_jobs_cannot_write_one_file(tmp_path):
    first, second = (BatchOutputFile(tmp_path / "out.jsonl", tmp_path, set()) for _ in range(2))
    with first, pytest.raises(TokenwellError, match="Another process"), second:
        pass
