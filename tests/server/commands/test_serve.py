"""These tests run the `tokenwell` command as a process."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig

import httpx
import pytest

from bench.soak import soak
from server import VERSION
from server.commands.check import check
from server.settings import CheckSettings
from tests.live import command, process
from tests.support import PATIENCE, ROOT, wait_for

pytestmark = pytest.mark.slow
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
STREAM = {"prompt": "Hi", "ignore_eos": True}


def with_step(statement, *arguments):
    """Return the command line of a server that runs `statement` before each step past warm-up."""
    program = (
        "import sys, time\n"
        "from server.cli import main\n"
        "from worker.engine.engine import Engine\n"
        "compute = Engine._compute\n"
        "def step(self, chunks, *rest):\n"
        f"    if chunks[0].end > 4: {statement}\n"
        "    return compute(self, chunks, *rest)\n"
        "Engine._compute = step\n"
        "main()"
    )
    return [sys.executable, "-c", program, "--port", "0", *map(str, arguments)]


def stream(url, count):
    body = {**STREAM, "max_new_tokens": count}
    with httpx.stream(
        "POST", f"{url}/generate_stream", json=body, timeout=PATIENCE, trust_env=False
    ) as response:
        yield from map(json.loads, response.iter_lines())


def status_of(url):
    return httpx.get(f"{url}/health", trust_env=False).status_code


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model-path", "./no/such/folder"], "There is no folder ./no/such/folder"),
        (["--dtype", "int3"], "--dtype (TOKENWELL_DTYPE)"),
        (["--port", "TAKEN"], "already in use"),
    ],
)
def test_a_mistake_is_one_sentence(flags, message):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        flags = [flag.replace("TAKEN", str(taken.getsockname()[1])) for flag in flags]
        result = subprocess.run(
            command("--port", 0, *flags), cwd=ROOT, capture_output=True, text=True
        )
    [line] = [line for line in result.stderr.splitlines() if " INFO " not in line]
    assert result.returncode != 0 and message in line


def test_check_prints_a_table_for_people(old_checkpoint):
    arguments = command("check", "--model-path", old_checkpoint("prefix"))
    table = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert table.returncode == 0
    assert "Running the checkpoint's own code" in table.stderr
    for part in (
        "late vocabulary",
        "generic (not fused",
        "numbered rounds",
        "256 tokens",
        "tokens/s",
    ):
        assert part in table.stdout


def test_check_reports_a_failure_as_json_for_scripts(tmp_path):
    arguments = command("check", "--model-path", tmp_path / "missing", "--json")
    failed = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True)
    assert failed.returncode == 1
    assert "There is no folder" in json.loads(failed.stdout)["error"]


def test_check_reports_a_folder_that_holds_no_model(tmp_path, capsys):
    assert check(CheckSettings(model_path=str(tmp_path), json=True)) == 1
    assert "no config.json" in json.loads(capsys.readouterr().out)["error"]


@posix
def test_sigterm_lets_streams_finish_within_the_grace(tiny_llama):
    arguments = with_step("time.sleep(0.02)", "--model-path", tiny_llama, "--shutdown-grace", 4)
    with process(arguments) as (child, url):
        short = stream(url, 30)
        endless = stream(url, 2000)
        next(endless)
        next(short)
        child.terminate()
        wait_for(lambda: status_of(url) == 503)
        assert list(stream(url, 1)) == [{"text": "The server is shutting down.", "error_code": 1}]
        assert list(short)[-1]["finish_reason"] == "length"
        assert list(endless)[-1] == {"text": "The server is shutting down.", "error_code": 1}
        assert child.wait(PATIENCE) == 0


@posix
def test_ctrl_c_does_not_wait_for_a_stuck_step(tiny_llama):
    with process(with_step("time.sleep(999)", "--model-path", tiny_llama)) as (child, url):
        lines = stream(url, 100)
        next(lines)
        child.send_signal(signal.SIGINT)
        assert (list(lines)[-1]["error_code"], child.wait(PATIENCE)) == (1, 0)


@posix
def test_ctrl_c_while_loading(old_checkpoint, tmp_path):
    folder = shutil.copytree(old_checkpoint("glm4"), tmp_path / "model")
    (folder / "blocks.py").write_text("import time; print('loading', flush=True); time.sleep(999)")
    arguments = command("--model-path", folder, "--port", 0, "--host", "127.0.0.1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(arguments, cwd=ROOT, **pipes) as child:
        child.stdout.readline()
        child.send_signal(signal.SIGINT)
        assert b"Traceback" not in child.communicate(timeout=PATIENCE)[1]
        assert child.returncode == 130


def test_a_dead_engine_ends_streams_and_the_process(tiny_llama):
    arguments = with_step("raise SystemError('broken')", "--model-path", tiny_llama)
    with process(arguments) as (child, url):
        assert list(stream(url, 100))[-1]["text"] == "The engine has died: SystemError: broken"
        assert (status_of(url), child.wait(PATIENCE)) == (503, 1)


def test_streams_pass_nginx_token_by_token(server, tmp_path):
    nginx = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    if not nginx:
        pytest.skip("needs nginx")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    (tmp_path / "nginx.conf").write_text(
        "daemon off; master_process off; pid pid; error_log stderr; events {}"
        + "http { access_log off;"
        + "".join(f"{kind}_temp_path temp;" for kind in kinds)
        + f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {server.url}; }} }} }}"
    )
    with subprocess.Popen([nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
        try:
            wait_for((tmp_path / "pid").exists)
            for path in ("/generate_stream", "/v1/completions"):
                server.tap.say("one two three four")
                server.tap.hold()
                server.tap.allow(1, wait=False)
                url = f"http://127.0.0.1:{port}{path}"
                body = {**STREAM, "stream": True}
                with server.client.stream("POST", url, json=body) as response:
                    lines = filter(None, response.iter_lines())
                    for word in ("one", "two", "three"):
                        assert word in next(lines)
                        server.tap.allow(1)
                server.tap.reset()
                server.wait_until_idle()
        finally:
            proxy.terminate()


@pytest.mark.parametrize("runner", ["fused", "generic"])
@pytest.mark.sweep(every=2)
def test_a_short_soak(tiny_llama, runner):
    report = soak(str(tiny_llama), requests=300, clients=64, runner=runner)
    assert report.problems == []
    assert report.samples and all(report.outcomes[kind] for kind in ("whole", "left", "400"))


def test_variables_that_set_nothing_are_pointed_out(tmp_path):
    link = "tcp://10.0.0.1:80"
    variables = {"APIKEY": "secret", "PORT": link, "PORT_80_TCP": link, "PORT_80_TCP_PORT": "80"}
    variables |= {"SERVICE_HOST": "10.0.0.1", "HOST": "127.0.0.2"}
    environment = os.environ | {f"TOKENWELL_{name}": value for name, value in variables.items()}
    arguments = command("--model-path", tmp_path / "missing")  # This fails before the slow imports.
    result = subprocess.run(arguments, cwd=ROOT, env=environment, capture_output=True, text=True)
    typo, port = [line for line in result.stderr.splitlines() if "WARNING" in line]
    assert "TOKENWELL_APIKEY" in typo
    assert "the nearest is TOKENWELL_API_KEY" in typo
    assert "TOKENWELL_PORT, which Kubernetes" in port
    assert "No API key is required" in result.stderr
    assert "secret" not in result.stderr
    assert "There is no folder" in result.stderr


def test_the_tokenwell_command_is_safe_from_files_in_the_working_folder(tmp_path):
    for name in ("server.py", "worker.py"):
        (tmp_path / name).write_text("raise SystemExit('shadowed')")
    script = shutil.which("tokenwell", path=sysconfig.get_path("scripts"))
    assert b"--model-path" in subprocess.check_output([script, "--help"], cwd=tmp_path)
    assert "`worker.py`" in (ROOT / "docs/configuration.md").read_text("utf-8")


@posix
def test_the_log_of_a_whole_run(tiny_llama):
    environment = {name: value for name, value in os.environ.items() if "PROGRESS_BARS" not in name}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    arguments = command("serve", tiny_llama, "--port", 0)
    with subprocess.Popen(
        arguments, cwd=ROOT, env=environment | {"TQDM_DELAY": "0"}, **options
    ) as child:
        next(line for line in child.stdout if "ready at" in line)
        child.terminate()
        lines = child.stderr.read().splitlines()
    assert all(re.match(r"\S+ \S+ INFO ", line) for line in lines), lines  # so no progress bar
    messages = [line.partition("INFO")[2].strip() for line in lines]
    assert messages[:2] == [f"Tokenwell {VERSION} is starting", "No API key is required"]
    assert messages[-2:] == ["Shutting down, with 0 requests open", "Stopped after 0 requests"]
