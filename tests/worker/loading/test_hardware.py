"""An unusable GPU is explained, and the thread count respects a container's quota."""

import pytest
import torch

from worker import LoadError
from worker.loading import hardware


def test_a_cpu_build_beside_a_gpu_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(hardware.shutil, "which", lambda name: name)
    assert hardware.find_hardware("auto", 5).budgets == (5,)
    assert "CPU build" in caplog.text


def test_a_gpu_that_torch_counts_but_cannot_use_is_pointed_out(monkeypatch, caplog):
    def refuse(*_):
        raise RuntimeError("The driver is too old (found version 12040).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", refuse)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    assert hardware.find_hardware("auto", None).kind == "cpu"
    with pytest.raises(LoadError, match="Cannot use cuda:0") as caught:
        hardware.find_hardware("cuda", None)
    assert "will run on the CPU" in caplog.text
    for phrase in ("CUDA 13.0", "found version 12040", "update the driver"):
        assert phrase in caplog.text
        assert phrase in str(caught.value)


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "150000 100000"}, 1),
        ({"cpu.max": "400000 100000"}, 4),
        ({"cpu.max": "max 100000"}, 8),
        ({"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
    ],
)
def test_threads_respect_a_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(hardware.psutil, "cpu_count", lambda logical: 8)
    monkeypatch.setattr(hardware.os, "sched_getaffinity", lambda _: range(16), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert hardware.default_threads(tmp_path) == threads
