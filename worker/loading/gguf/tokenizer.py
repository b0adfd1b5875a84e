"""This module rebuilds a tokenizer from a GGUF file, so that it gives llama.cpp's token ids.

The file has the vocabulary, but only a name for the rule that splits text into words. transformers
takes GPT-2's rule for a name that it does not know. Here, such a file is refused.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, normalizers, pre_tokenizers
from tokenizers.models import BPE
from transformers import TokenizersBackend
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from worker.loading.gguf.files import GgufModel

_SPACE = "▁"  # SentencePiece writes a space so.
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_DIGIT = r"\p{N}"

# Each rule is a list of patterns, and each pattern splits the pieces that the one before has left.
_SPLIT_RULES: dict[str, tuple[str, ...]] = {
    **{name: (pattern,) for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()},
    **dict.fromkeys(["gpt-2", "phi-2", "mpt", "olmo", "granite-docling"], (_GPT2_WORDS,)),
    **dict.fromkeys(["smollm", "starcoder", "refact", "command-r"], (_DIGIT, _GPT2_WORDS)),
    **dict.fromkeys(["chatglm-bpe", "glm4"], (GGUF_PRE_TOKENIZER_SPLITS["llama3"],)),
    "stablelm2": (GGUF_PRE_TOKENIZER_SPLITS["qwen2"],),
    "pixtral": (GGUF_PRE_TOKENIZER_SPLITS["tekken"],),
}
_LLAMA3_RULES = {"llama3", "llama-v3", "llama-bpe", "falcon3", "falcon-h1", "midm-2.0", "lfm2"}
# Under these rules, a word that is in the vocabulary is one token, whatever the merges would give.
_WHOLE_WORD_RULES = {*_LLAMA3_RULES, "jina-v5-nano", "tekken", "pixtral", "glm4"}
# Under these, a prompt starts with the BOS token unless the file says otherwise.
_RULES_THAT_ADD_BOS = {*_LLAMA3_RULES, "jina-v5-nano", "tekken", "pixtral"}

# A file's keys name only some of the tokens that end a reply. llama.cpp knows the others by text.
_END_TOKENS = {
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|call|>",
    "<|return|>",
    "<|observation|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
}
_PHI3_END_TOKEN = "<|end|>"  # In gpt-oss, the same text ends only a part of a reply.
# Some exporters give these the type of ordinary tokens, and they would then be spelled in pieces.
_ALWAYS_CONTROL_TOKENS = {*_END_TOKENS, "<start_of_turn>", "<|im_start|>"}

_SPECIAL_TOKEN_KEYS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_PHI3_TOKENS_THAT_KEEP_SPACES = ("<unk>", "<s>", "<|endoftext|>")


def build_tokenizer(model: GgufModel) -> TokenizersBackend:
    """Return the file's tokenizer. Raise ValueError if it cannot be rebuilt exactly."""
    settings = {}
    for key, value in model.metadata.items():
        if key.startswith("tokenizer.ggml."):
            settings[key.removeprefix("tokenizer.ggml.")] = value
    kind = settings.get("model")
    if kind not in _BUILDERS or "tokens" not in settings:
        raise ValueError(f"the file's tokenizer is of the unknown kind {kind!r}")
    if kind == "gemma4":  # Published files get these two wrong, or leave them out.
        settings |= {"add_bos_token": True, "add_space_prefix": False}
    tokens = settings["tokens"].tolist()
    backend = _BUILDERS[kind](settings, tokens)
    _add_normalizer(backend, settings)
    _add_whole_tokens(backend, model, tokens)

    special_tokens = {}
    for name, key in _SPECIAL_TOKEN_KEYS.items():
        token_id = settings.get(f"{key}_token_id")
        if token_id is not None and token_id < len(tokens):
            special_tokens[f"{name}_token"] = tokens[token_id]
    adds_bos_by_default = kind != "gpt2" or settings["pre"] in _RULES_THAT_ADD_BOS
    tokenizer = TokenizersBackend(
        tokenizer_object=backend, chat_template=_chat_templates(model), **special_tokens
    )
    if "bos_token" in special_tokens:
        tokenizer.add_bos_token = bool(settings.get("add_bos_token", adds_bos_by_default))
    if "eos_token" in special_tokens:
        tokenizer.add_eos_token = bool(settings.get("add_eos_token"))
    return tokenizer


def end_ids(model: GgufModel) -> list[int] | None:
    """Return the ids of all the tokens that end a reply."""
    metadata = model.metadata
    ids = {metadata.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")}
    if "tokenizer.ggml.eos_token_ids" in metadata:  # Ollama writes this list.
        ids.update(metadata["tokenizer.ggml.eos_token_ids"].tolist())
    end_tokens = _END_TOKENS
    if model.architecture == "phi3":
        end_tokens = {*_END_TOKENS, _PHI3_END_TOKEN}
    if "tokenizer.ggml.tokens" in metadata:
        tokens = metadata["tokenizer.ggml.tokens"].tolist()
        ids.update(token_id for token_id, token in enumerate(tokens) if token in end_tokens)
    return sorted(token_id for token_id in ids if token_id is not None) or None


def _add_normalizer(tokenizer: Tokenizer, settings: dict[str, Any]) -> None:
    """Add Unicode's NFC if the file asks for it, and refuse any other change to the text."""
    for key, value in settings.items():
        is_unsupported = key.startswith(("normalizer.", "metaspace.")) and key != "normalizer.nfc"
        if is_unsupported and value not in (False, "never"):
            raise ValueError(f"the file sets tokenizer.ggml.{key}")
    if settings.get("normalizer.nfc"):
        later_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
        tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), *later_steps])


def _byte_level(settings: dict[str, Any], tokens: list[str]) -> Tokenizer:
    """Build a BPE over bytes, as GPT-2 has."""
    rule = settings.get("pre")
    if rule not in _SPLIT_RULES:
        raise ValueError(f"the file splits text by the unknown rule {rule!r}")
    bpe = BPE(_ids_of(tokens), _merges(settings), ignore_merges=rule in _WHOLE_WORD_RULES)
    tokenizer = Tokenizer(bpe)
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _SPLIT_RULES[rule]]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _sentencepiece(settings: dict[str, Any], tokens: list[str]) -> Tokenizer:
    """Build SentencePiece's BPE, which first merges the pair that gives the best-scored token."""
    scores = {}
    for token, score, token_type in zip(
        tokens, settings["scores"].tolist(), settings["token_type"].tolist(), strict=True
    ):
        if token_type == TokenType.NORMAL:
            scores[token] = score
    in_order_of_ids = list(scores.values())
    if in_order_of_ids == sorted(in_order_of_ids):  # Converters fill in a constant, or the ids.
        raise ValueError("the file's tokens have no scores, so the order of their merges is lost")
    merges = generate_merges(_ids_of(list(scores)), scores)
    return _with_spaces_escaped(settings, tokens, merges)


def _gemma4(settings: dict[str, Any], tokens: list[str]) -> Tokenizer:
    return _with_spaces_escaped(settings, tokens, _merges(settings))


def _with_spaces_escaped(
    settings: dict[str, Any], tokens: list[str], merges: list[tuple[str, str]]
) -> Tokenizer:
    """Build a BPE over characters, which spells an unknown character in bytes."""
    tokenizer = Tokenizer(BPE(_ids_of(tokens), merges, byte_fallback=True))
    normalizing: list[Any] = [normalizers.Replace(" ", _SPACE)]
    decoding = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.get("add_space_prefix", True):
        normalizing.insert(0, normalizers.Prepend(_SPACE))
        decoding.append(decoders.Strip(content=" ", left=1))
    tokenizer.normalizer = normalizers.Sequence(normalizing)
    tokenizer.decoder = decoders.Sequence(decoding)
    return tokenizer


_BUILDERS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma4}


def _ids_of(tokens: list[str]) -> dict[str, int]:
    return {token: token_id for token_id, token in enumerate(tokens)}


def _merges(settings: dict[str, Any]) -> list[tuple[str, str]]:
    merges = []
    for merge in settings["merges"].tolist():
        space = merge.index(" ", 1)
        merges.append((merge[:space], merge[space + 1 :]))
    return merges


def _add_whole_tokens(tokenizer: Tokenizer, model: GgufModel, tokens: list[str]) -> None:
    """Add the tokens that are matched in the text before it is split, such as `<|im_start|>`."""
    name = str(model.metadata.get("general.name", "")).lower()
    is_phi3 = "phi-3" in name or "phi3" in name  # The file has no flag for this.
    added = []
    for token, token_type in zip(
        tokens, model.metadata["tokenizer.ggml.token_type"].tolist(), strict=True
    ):
        if token_type == TokenType.NORMAL and token in _ALWAYS_CONTROL_TOKENS:
            token_type = TokenType.CONTROL
        is_special = token_type in (TokenType.CONTROL, TokenType.UNKNOWN)
        if is_special or token_type == TokenType.USER_DEFINED:
            strips = is_phi3 and token not in _PHI3_TOKENS_THAT_KEEP_SPACES
            added.append(AddedToken(token, special=is_special, normalized=False, rstrip=strips))
    tokenizer.add_tokens(added)


def _chat_templates(model: GgufModel) -> str | dict[str, str] | None:
    """Return the chat template, or several by their names if there is one for tools or the like."""
    templates = {}
    for key, value in model.metadata.items():
        if key == "tokenizer.chat_template":
            templates["default"] = value
        elif key.startswith("tokenizer.chat_template."):
            templates[key.removeprefix("tokenizer.chat_template.")] = value
    return templates if len(templates) > 1 else templates.get("default")
