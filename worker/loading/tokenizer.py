"""This module loads a tokenizer, and chooses between a checkpoint's slow and fast classes."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizer, PreTrainedTokenizerBase

from worker.compat.tokenizers import adapt_tokenizer_class
from worker.errors import LoadError, TokenwellError, summarize_error
from worker.loading.checkpoint import Checkpoint, require_not_lfs_pointer
from worker.loading.classes import ModelClasses
from worker.loading.format_hints import files_matching
from worker.loading.gguf.tokenizer import build_tokenizer

log = logging.getLogger(__name__)

_VOCABULARY_PATTERNS = (
    "tokenizer.json",
    "*.model",
    "*.tiktoken",
    "*vocab*",
    "*.spm",
    "tekken.json",
)
_PLAIN_TEXT = "The well is 42 metres deep, and it never runs dry."


@dataclass(frozen=True)
class _Candidate:
    """A candidate is a custom tokenizer that could be built, with how it treats plain text."""

    tokenizer: PreTrainedTokenizerBase
    ids: list[int]
    round_trips: bool


def round_trips(tokenizer: PreTrainedTokenizerBase) -> bool:
    """True if encoding and then decoding gives a plain sentence back unchanged."""
    ids = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return bool(text.strip() == _PLAIN_TEXT)


def has_tokenizer(checkpoint: Checkpoint) -> bool:
    """True if a checkpoint holds a vocabulary in any known file format."""
    return bool(_vocabulary_files(checkpoint))


def load_tokenizer(
    classes: ModelClasses, source: Checkpoint | None = None
) -> PreTrainedTokenizerBase:
    """Load the tokenizer from `source`, or else from the model's own checkpoint."""
    source = source or classes.checkpoint
    try:
        tokenizer = _build(classes, source)
        if not tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False):
            raise ValueError("it gives no tokens for plain text")
    except TokenwellError:
        raise
    except Exception as error:
        _require_intact_files(source)
        if source.gguf or has_tokenizer(source):
            problem = f"The tokenizer cannot be built: {summarize_error(error).rstrip('.')}"
        else:
            problem = f"{source.name} has no tokenizer files"
        raise LoadError(
            f"{problem}. --tokenizer takes them from a hub id or folder, such as the base model's."
        ) from error
    return tokenizer


def _vocabulary_files(checkpoint: Checkpoint) -> list[Path]:
    return files_matching(checkpoint.folder, _VOCABULARY_PATTERNS)


def _require_intact_files(source: Checkpoint) -> None:
    """Raise a LoadError that names a damaged file, which says more than transformers' error."""
    for file in _vocabulary_files(source):
        require_not_lfs_pointer(file)
    source.read_json("tokenizer.json")


def _build(classes: ModelClasses, source: Checkpoint) -> PreTrainedTokenizerBase:
    if source.gguf:
        return build_tokenizer(source.gguf)
    tokenizer_config = source.read_json("tokenizer_config.json")
    references = _custom_class_references(tokenizer_config, classes.config_json)
    if references and classes.trusted:
        tokenizer = _build_custom(classes, source, references)
    elif references and not (source.folder / "tokenizer.json").is_file():
        raise classes.untrusted_code_error()
    elif not has_tokenizer(source) and not tokenizer_config:
        raise FileNotFoundError  # Some of transformers' classes would make up a vocabulary.
    else:
        # Given the config, AutoTokenizer has no reason to look at the checkpoint's code.
        tokenizer = AutoTokenizer.from_pretrained(
            source.utf8_folder, config=classes.config, trust_remote_code=False
        )
    if classes.model_code is not None and getattr(tokenizer, "is_fast", False):
        _apply_saved_bos_and_eos_flags(tokenizer, tokenizer_config, classes)
    return tokenizer


def _custom_class_references(
    tokenizer_config: dict[str, Any], model_config: dict[str, Any]
) -> list[str]:
    """Return the custom tokenizer classes that an `auto_map` names, with the slow one first."""
    references = tokenizer_config.get("auto_map") or model_config.get("auto_map") or {}
    if isinstance(references, dict):  # The oldest checkpoints have the bare list in its place.
        references = references.get("AutoTokenizer", [])
    if isinstance(references, str):
        return [references]
    return [reference for reference in references if reference]


def _build_custom(
    classes: ModelClasses, source: Checkpoint, references: list[str]
) -> PreTrainedTokenizerBase:
    """Return the checkpoint's fast tokenizer, unless it disagrees with a sound slow one."""
    candidates = []
    errors = []
    for reference in references:
        try:
            candidates.append(_build_candidate(classes, source, reference))
        except Exception as error:
            errors.append(error)
    if not candidates:
        raise errors[0]
    slow = candidates[0]
    fast = candidates[-1]
    fast_is_wrong = slow.round_trips and (fast.ids != slow.ids or not fast.round_trips)
    if fast_is_wrong and classes.shims.apply("slow tokenizer"):
        log.info("Using the slow tokenizer, because the fast one disagrees with it")
        return slow.tokenizer
    return fast.tokenizer


def _build_candidate(classes: ModelClasses, source: Checkpoint, reference: str) -> _Candidate:
    tokenizer_class, code = classes.import_custom_class(reference, source)
    if issubclass(tokenizer_class, PreTrainedTokenizer):
        tokenizer_class = adapt_tokenizer_class(tokenizer_class, code.source, classes.shims)
    tokenizer = tokenizer_class.from_pretrained(source.utf8_folder)
    return _Candidate(tokenizer, tokenizer.encode(_PLAIN_TEXT), round_trips(tokenizer))


def _apply_saved_bos_and_eos_flags(
    tokenizer: PreTrainedTokenizerBase, tokenizer_config: dict[str, Any], classes: ModelClasses
) -> None:
    """Make a Llama-style fast tokenizer obey `add_bos_token` and `add_eos_token`.

    In transformers 4, such classes rebuilt their post-processor from these two flags.
    """
    if "add_bos_token" not in tokenizer_config:
        return
    if "Llama" not in tokenizer_config.get("tokenizer_class", ""):
        return
    add_bos = bool(tokenizer_config["add_bos_token"])
    add_eos = bool(tokenizer_config.get("add_eos_token"))
    expected = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    if add_bos:
        expected = [tokenizer.bos_token_id, *expected]
    if add_eos:
        expected = [*expected, tokenizer.eos_token_id]
    if tokenizer.encode(_PLAIN_TEXT) != expected and classes.shims.apply("add_bos_token"):
        tokenizer.add_bos_token = add_bos
        tokenizer.add_eos_token = add_eos
