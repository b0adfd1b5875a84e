"""`quantize --output` never deletes finished work, and names whatever it leaves."""

import errno
import signal
import sys
from pathlib import Path

import pytest

from server.commands.quantize import quantize
from server.settings import QuantizeSettings
from worker import TokenwellError
from worker.api import quantize as quantize_api
from worker.calibration.command import Report
from worker.calibration.output import staged_folder

FILES = ["config.json", "model.safetensors", "tokenizer.json"]


def write_files(staging):
    for name in FILES:
        (staging / name).write_text("ours")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_an_empty_mount_point_is_filled(tmp_path, monkeypatch):
    volume = tmp_path / "volume"
    rename = Path.rename
    (volume / "lost+found").mkdir(parents=True)

    def rename_within_a_device(source, target):
        if (volume in source.parents) != (volume in target.parents) or target == volume:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", rename_within_a_device)
    with staged_folder(volume) as staging:
        write_files(staging)
        (volume / ".DS_Store").touch()
    assert names(volume) == sorted([*FILES, ".DS_Store", "lost+found"])
    assert names(tmp_path) == ["volume"]


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("intruder", ["notes.txt", "config.json"])
def test_a_file_that_appears_meanwhile_costs_nothing(tmp_path, existed, intruder):
    output = tmp_path / "nf4"
    if existed:
        output.mkdir()
    with pytest.raises(TokenwellError, match=intruder) as caught, staged_folder(output) as staging:
        write_files(staging)
        output.mkdir(exist_ok=True)
        (output / intruder).write_text("theirs")
    assert f"is in {staging}" in str(caught.value)
    assert names(staging) == FILES
    assert (output / intruder).read_text() == "theirs"


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.EIO, "Input/output error")])
def test_a_move_that_fails_halfway_is_undone(tmp_path, monkeypatch, error):
    rename = Path.rename

    def fail_at_the_config(source, target):
        if source.name == "config.json":
            assert names(source.parent) == ["config.json"]
            raise error
        return rename(source, target)

    monkeypatch.setattr(Path, "rename", fail_at_the_config)
    with pytest.raises(TokenwellError, match="is finished"), staged_folder(tmp_path) as staging:
        write_files(staging)
    assert names(staging) == FILES
    assert names(tmp_path) == [staging.name]


@pytest.mark.parametrize("subfolder", ["", "nf4"])
def test_what_a_killed_run_left_is_named_and_kept(tmp_path, caplog, subfolder):
    leftover = tmp_path / subfolder / "nf4.0123abcd.partial"
    leftover.mkdir(parents=True)
    with staged_folder(tmp_path / "nf4") as staging:
        write_files(staging)
    assert f"{leftover} is from another run" in caplog.text
    assert leftover.is_dir()
    assert (tmp_path / "nf4" / "config.json").is_file()


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGHUP")
@pytest.mark.parametrize(
    ("nohup", "expected_status", "expected_names"), [(False, 130, []), (True, 0, ["nf4"])]
)
def test_a_closed_terminal_leaves_nothing_unfinished(
    tmp_path, monkeypatch, nohup, expected_status, expected_names
):
    def hang_up_twice(options, output, *_):
        with staged_folder(output) as staging:
            write_files(staging)
            try:
                signal.raise_signal(signal.SIGHUP)
            finally:
                signal.raise_signal(signal.SIGHUP)
        return Report(kl=0.1, plain_kl=0.2, measured_tokens=1, nbytes=1)

    monkeypatch.setattr(quantize_api, "quantize", hang_up_twice)
    stop_signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in stop_signals}
    signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else lambda *_: pytest.fail("unhandled"))
    try:
        status = quantize(QuantizeSettings(model_path=tmp_path, output=tmp_path / "nf4"))
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert status == expected_status
    assert names(tmp_path) == expected_names
