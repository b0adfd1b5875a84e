"""A tokenizer that is rebuilt from a GGUF file gives the ids of the original, or is refused."""

import io
from pydoc_data.topics import topics

import gguf
import pytest
import sentencepiece
from gguf import TokenType
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from bench.byte_tokenizer import save_byte_tokenizer
from tests.support import SMOL
from tests.worker.loading.gguf.writing import rewrite
from worker import LoadError
from worker.loading.gguf.files import open_model
from worker.loading.gguf.tokenizer import build_tokenizer

TEXTS = [
    "Hello, world!",
    "  two spaces,\ta tab\r\nand lines\n\n\n ",
    "It's 2048 or 3.14159, I'LL say",
    "naïve café — 東京タワー 🦙👩‍🔬 привет",
    "def f(x):\n        return x ** 2  # squared",
    topics["import"][:3000],
]


def rebuilt(tmp_path, **settings):
    keys = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    return build_tokenizer(open_model(rewrite("qwen2", tmp_path / "model.gguf", keys=keys)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "rule"), [(SMOL, "smollm"), ("ibm-granite/granite-4.0-350m", "dbrx")]
)
def test_byte_level_ids_are_the_originals(tmp_path, name, rule):
    original = AutoTokenizer.from_pretrained(name)
    original.save_pretrained(tmp_path / "original")
    merges = gguf.SpecialVocab(tmp_path / "original", load_merges=True).merges
    types = [TokenType.NORMAL.value] * len(original)
    for token_id, token in original.added_tokens_decoder.items():
        types[token_id] = (TokenType.CONTROL if token.special else TokenType.USER_DEFINED).value
    tokens = original.convert_ids_to_tokens(range(len(original)))
    tokenizer = rebuilt(tmp_path, pre=rule, tokens=tokens, token_type=types, merges=merges)

    # transformers' class for SmolLM2 drops the file's split of digits, which llama.cpp keeps.
    published = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    chat = original.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    for text in [*TEXTS, chat]:
        ids = tokenizer.encode(text)
        assert ids == published.encode(text).ids
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("prefix", [True, False])
def test_sentencepiece_ids_are_the_originals(tmp_path, prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(topics["import"].splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        add_dummy_prefix=prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    ids = list(range(len(original)))
    types = [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *[TokenType.BYTE] * 256]
    types += [TokenType.NORMAL] * (len(ids) - len(types))
    tokenizer = rebuilt(
        tmp_path,
        model="llama",
        tokens=original.id_to_piece(ids),
        scores=original.get_score(ids),
        token_type=[token_type.value for token_type in types],
        add_space_prefix=prefix,
        bos_token_id=1,
    )
    for text in TEXTS:
        assert tokenizer.encode(text) == original.encode(text, add_bos=True)
        assert tokenizer.decode(original.encode(text)) == text


def test_nfc_is_applied_only_if_the_file_asks_for_it(tmp_path):
    for asks in (True, False):
        tokenizer = rebuilt(tmp_path, **{"normalizer.nfc": asks})
        assert (tokenizer.encode("cafe\u0301") == tokenizer.encode("caf\u00e9")) is asks


def test_turn_markers_are_whole_tokens_whatever_their_type(tmp_path):
    tokens = ["<start_of_turn>", "<end_of_turn>", "t", "h", "th"]
    tokenizer = rebuilt(tmp_path, tokens=tokens, token_type=[TokenType.NORMAL.value] * 5)
    assert tokenizer.encode("<start_of_turn>th<end_of_turn>") == [0, 4, 1]


@pytest.mark.parametrize("kind", [{"model": "gemma4"}, {"model": "llama", "pre": "gemma4"}])
def test_gemma_4_merges_in_order_after_a_bos_and_no_space(tmp_path, kind):
    """The second kind is how Ollama writes it, with the ids in place of scores."""
    tokenizer = rebuilt(
        tmp_path,
        **kind,
        tokens=["<bos>", "▁", "a", "b", "c", "ab", "bc"],
        token_type=[TokenType.CONTROL.value] + [TokenType.NORMAL.value] * 6,
        scores=list(map(float, range(7))),
        merges=["a b", "b c"],
        bos_token_id=0,
        add_bos_token=False,
    )
    assert tokenizer.encode("abc a") == [0, 5, 4, 1, 2]


def test_the_chat_templates_come_from_the_file(tmp_path):
    keys = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    tokenizer = build_tokenizer(open_model(rewrite("qwen2", tmp_path / "model.gguf", keys=keys)))
    assert tokenizer.chat_template == {"default": "plain", "tool_use": "tools"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pre": "a-new-rule"}, "unknown rule 'a-new-rule'"),
        ({"pre": "default"}, "unknown rule 'default'"),
        ({"pre": None}, "unknown rule None"),
        ({"model": "t5"}, "unknown kind 't5'"),
        ({"model": "llama", "scores": [-1000.0] * 256}, "order of their merges is lost"),
        ({"model": "llama", "scores": list(map(float, range(256)))}, "merges is lost"),
        ({"normalizer.lowercase": True}, "sets tokenizer.ggml.normalizer.lowercase"),
    ],
)
def test_one_that_cannot_be_rebuilt_needs_the_flag(load, tmp_path, settings, message):
    keys = {f"tokenizer.ggml.{key}": value for key, value in settings.items()}
    file = rewrite("qwen2", tmp_path / "model.gguf", keys=keys)
    with pytest.raises(LoadError, match=f"{message}.*--tokenizer takes"):
        load(file)


def test_the_flag_replaces_the_files_tokenizer(load, tmp_path):
    file = rewrite("qwen2", tmp_path / "model.gguf", keys={"tokenizer.ggml.pre": "a-new-rule"})
    save_byte_tokenizer(tmp_path / "tokenizer")
    assert load(file, tokenizer=str(tmp_path / "tokenizer")).info.runner == "fused"
