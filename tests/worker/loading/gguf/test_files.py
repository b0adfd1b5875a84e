"""A GGUF model is found however it was named, split or stored, and a damaged one is refused."""

import random
import shutil
import struct
import tracemalloc

import pytest
import torch

from tests.oracles import dequantized_model, reference_logits
from tests.worker.loading.gguf.record import FILES, PROMPT
from tests.worker.loading.gguf.writing import rewrite
from tests.worker.loading.test_hub import FIRST_COMMIT, NAME, hub  # noqa: F401
from worker import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.gguf.files import files_with_tag

FILE = FILES / "qwen2.gguf"


def assert_is_the_model(name):
    logits = reference_logits(dequantized_model(name), [PROMPT])
    assert torch.equal(logits, reference_logits(dequantized_model(FILE), [PROMPT]))


@pytest.fixture
def shards(tmp_path):
    (tmp_path / "split").mkdir()
    rewrite("qwen2", tmp_path / "split/model-F32.gguf", split_max_tensors=10)
    return sorted((tmp_path / "split").iterdir())


def test_a_blob_is_known_by_its_magic(tmp_path):
    assert_is_the_model(shutil.copy(FILE, tmp_path / "sha256-0123abcd"))


def test_a_split_set_is_found_by_any_shard_or_by_its_folder(shards):
    assert len(shards) == 3
    shutil.copy(FILE, shards[0].with_name("mmproj-F16.gguf"))
    for name in (shards[0], shards[2], shards[0].parent):
        assert_is_the_model(name)


def test_a_missing_shard_is_named(shards):
    shards[1].unlink()
    with pytest.raises(LoadError, match=r"one of 3 shards, and .*00002-of-00003.gguf is missing"):
        Checkpoint.find(str(shards[0]))


def test_a_renamed_shard_is_refused(shards):
    with pytest.raises(LoadError, match="one of 3 shards, whose names must end"):
        Checkpoint.find(str(shards[0].rename(shards[0].with_name("model.gguf"))))


def test_a_folder_of_several_models_lists_them(tmp_path):
    for name in ("a-Q4_0.gguf", "a-Q8_0.gguf"):
        shutil.copy(FILE, tmp_path / name)
    with pytest.raises(LoadError, match=r"several GGUF models.*a-Q4_0.gguf, a-Q8_0.gguf"):
        Checkpoint.find(str(tmp_path))


def header(num_tensors, num_keys, rest=b""):
    return b"GGUF" + struct.pack("<IQQ", 3, num_tensors, num_keys) + rest


def string(text):
    return struct.pack("<Q", len(text)) + text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not a GGUF file"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"GGUF", "header runs past its end"),
        (b"GGUF" + struct.pack(">IQQ", 3, 1, 1), "little-endian"),
        (header(2**60, 1), "claims 1,152,921,504,606,846,976 tensors"),
        (header(1, 2**40), "claims .* metadata keys"),
        (header(0, 1, struct.pack("<Q", 2**62)), "header runs past its end"),
        (header(0, 1, string(b"a") + struct.pack("<IIQ", 9, 8, 2**50)), "elements in one array"),
        (header(0, 1, string(b"a") + struct.pack("<IIQ", 9, 9, 1)), "unknown type 9"),
        (header(1, 0, string(b"t") + struct.pack("<I", 2**31)), "dimensions in one tensor"),
        (header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, 32, 999, 0)), "type number 999"),
        (header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, 33, 2, 0)), "impossible shape"),
        (header(1, 0, string(b"t") + struct.pack("<IQIQ", 1, 2**60, 0, 0)), "is incomplete"),
        (FILE.read_bytes()[:-100], "is incomplete: it has .* bytes, and its tensors need"),
        (FILE.read_bytes()[:2000], "damaged or incomplete"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_refused_in_little_memory(tmp_path, content, message):
    (tmp_path / "model.gguf").write_bytes(content)
    tracemalloc.start()
    try:
        with pytest.raises(LoadError, match=message):
            Checkpoint.find(str(tmp_path / "model.gguf"))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1_000_000


def test_any_damage_to_the_header_gives_a_load_error_or_none(tmp_path):
    original = FILE.read_bytes()
    generator = random.Random(0)
    num_refused = 0
    for _ in range(300):
        content = bytearray(original)
        content[generator.randrange(4, 6500)] = generator.randrange(256)
        (tmp_path / "model.gguf").write_bytes(content)
        try:
            Checkpoint.find(str(tmp_path / "model.gguf"))
        except LoadError:
            num_refused += 1
    assert 50 < num_refused < 300


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("q4_k_m", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("m-UD-Q4_K_M.gguf", ["m-UD-Q4_K_M.gguf"]),
        ("F16", ["m.f16.gguf"]),
        ("BF16", ["BF16/m-BF16-00001-of-00002.gguf"]),
        ("Q8_0", ["large-Q8_0.gguf", "small-Q8_0.gguf"]),
        ("Q4_K", []),
    ],
)
def test_a_tag_names_the_end_of_a_file(tag, expected):
    names = (
        "m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m.f16.gguf mmproj-F16.gguf small-Q8_0.gguf large-Q8_0.gguf "
        "BF16/m-BF16-00001-of-00002.gguf BF16/m-BF16-00002-of-00002.gguf README.md"
    )
    assert files_with_tag(names.split(), tag) == expected


@pytest.fixture
def gguf_hub(hub, shards):  # noqa: F811
    hub.files = {f"F32/{shard.name}": shard.read_bytes() for shard in shards}
    hub.files |= {"model-Q4_0.gguf": b"other", "config.json": b"{}"}
    return hub


@pytest.mark.slow
def test_only_the_tagged_model_is_downloaded_and_then_serves_offline(gguf_hub, tmp_path, load):
    assert_is_the_model(f"{NAME}:F32")
    downloaded = [path.name for path in (tmp_path / "cache").glob("*/snapshots/**/*.*")]
    assert sorted(downloaded) == [f"model-F32-0000{n}-of-00003.gguf" for n in (1, 2, 3)]

    gguf_hub.down = True
    Checkpoint.require(f"{NAME}:F32")
    assert load(f"hf.co/{NAME}:f32").info.revision == FIRST_COMMIT
    with pytest.raises(LoadError, match="the hub did not provide it"):
        Checkpoint.find(f"{NAME}:Q4_0")


@pytest.mark.slow
@pytest.mark.parametrize("name", [NAME, f"{NAME}:Q6_K"])
def test_without_a_matching_tag_the_choices_are_listed(gguf_hub, name):
    with pytest.raises(LoadError, match=r"It has F32/model-F32-00001.*, model-Q4_0.gguf"):
        Checkpoint.find(name)
