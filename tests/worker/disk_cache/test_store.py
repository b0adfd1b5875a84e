"""The disk cache keeps within its size, and never returns what is damaged."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from worker.disk_cache.keys import files_identity, make_key
from worker.disk_cache.store import DiskCache


def name(number):
    return f"{make_key(number)}.checks"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_the_least_recently_used_entries_go_and_other_files_stay(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=3500)
    notes = tmp_path / "notes.txt"
    notes.write_bytes(bytes(9000))
    age(notes, 999)
    for number in range(3):
        cache.write_json(name(number), "a" * 1000)
        age(tmp_path / name(number), 100 - number)
    assert cache.read_json(name(0))
    cache.write_json(name(3), "a" * 1000)
    cache.write_json(name(4), "a" * 4000)
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", name(0), name(2), name(3)}


def test_what_a_crash_left_is_removed_after_a_day_or_for_room(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=3000)
    abandoned = cache.reserve(name(0), 10)
    recent = cache.reserve(name(1), 1000)
    abandoned.mkdir()
    (abandoned / "part").write_bytes(bytes(10))
    recent.write_bytes(bytes(1000))
    age(abandoned, 25 * 3600)
    cache.write_json(name(2), 2)
    assert (abandoned.exists(), recent.exists()) == (False, True)
    cache.write_json(name(3), "a" * 2500)
    assert not recent.exists()


def test_no_changed_byte_and_no_truncation_goes_unnoticed(tmp_path):
    cache = DiskCache(tmp_path, max_bytes=1000)
    cache.write_json(name(0), [10, 20])
    assert cache.read_json(name(0)) == [10, 20]
    content = (tmp_path / name(0)).read_bytes()
    for index, byte in enumerate(content):
        for damaged in (
            content[:index],
            content[:index] + bytes([byte ^ 1]) + content[index + 1 :],
        ):
            (tmp_path / name(0)).write_bytes(damaged)
            assert cache.read_json(name(0)) is None


def test_servers_may_write_and_evict_at_the_same_time(tmp_path):
    def churn(_):
        cache = DiskCache(tmp_path, max_bytes=3000)
        found = []
        for number in list(range(5)) * 20:
            cache.write_json(name(number), str(number) * 900)
            found.append(cache.read_json(name(number)) in (None, str(number) * 900))
        return all(found)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, range(4)))
    assert 0 < sum(path.stat().st_size for path in tmp_path.iterdir()) <= 3000


def test_the_cache_does_not_fill_the_disk(tmp_path):
    with pytest.raises(OSError, match="would stay free"):
        DiskCache(tmp_path, max_bytes=1 << 60).reserve(name(0), 1 << 59)


def test_a_copy_that_keeps_the_size_and_the_time_is_another_file(tmp_path):
    path = tmp_path / "weights"
    path.write_bytes(b"old")
    status = path.stat()
    before = files_identity([path])
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(b"new")
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert files_identity([path]) != before
