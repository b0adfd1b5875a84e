"""Loading the tokenizer, and choosing between a checkpoint's slow and fast classes."""

import logging
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizer

from worker.compat.tokenizers import adapt_tokenizer_class
from worker.errors import LoadError, TokenwellError, summary
from worker.loading.checkpoint import Checkpoint, require_content
from worker.loading.classes import ModelClasses

log = logging.getLogger(__name__)

_VOCABULARIES = ("tokenizer.json", "*.model", "*.tiktoken", "*vocab*", "*.spm", "tekken.json")
_PLAIN_TEXT = "The well is 42 metres deep, and it never runs dry."


def round_trips(tokenizer: Any) -> bool:
    ids = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return bool(text.strip() == _PLAIN_TEXT)


def has_tokenizer(source: Checkpoint) -> bool:
    return any(file for pattern in _VOCABULARIES for file in source.folder.glob(pattern))


def load_tokenizer(classes: ModelClasses, source: Checkpoint | None = None) -> Any:
    """From the model's own folder, unless another is given."""
    source = source or classes.checkpoint
    try:
        tokenizer = _load(classes, source)
        if not tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False):
            raise ValueError("it gives no tokens for plain text")
    except TokenwellError:
        raise
    except Exception as error:
        for file in (file for pattern in _VOCABULARIES for file in source.folder.glob(pattern)):
            require_content(file)
        source.read_json("tokenizer.json")
        problem = f"The tokenizer cannot be built: {summary(error).rstrip('.')}"
        raise LoadError(
            f"{problem if has_tokenizer(source) else f'{source.name} has no tokenizer files'}. "
            "--tokenizer takes them from a hub id or folder, such as the base model's."
        ) from error
    return tokenizer


def _load(classes: ModelClasses, source: Checkpoint) -> Any:
    saved = source.read_json("tokenizer_config.json")
    auto_map = saved.get("auto_map") or classes.values.get("auto_map") or {}
    references = auto_map.get("AutoTokenizer", []) if isinstance(auto_map, dict) else auto_map
    references = [references] if isinstance(references, str) else [r for r in references if r]
    if references and classes.trusted:
        tokenizer = _custom(classes, source, references)
    elif references and not (source.folder / "tokenizer.json").is_file():
        raise classes.distrust()
    elif not has_tokenizer(source) and not saved:  # some classes would make up a vocabulary
        raise FileNotFoundError
    else:  # given the config, AutoTokenizer has no reason to look at the checkpoint's code
        tokenizer = AutoTokenizer.from_pretrained(
            source.small_files, config=classes.config, trust_remote_code=False
        )
    if classes.model_code is not None and getattr(tokenizer, "is_fast", False):
        _honour_saved_flags(tokenizer, saved, classes)
    return tokenizer


def _custom(classes: ModelClasses, source: Checkpoint, references: list[str]) -> Any:
    """`references` has the slow class first. The fast one is taken only if it agrees with it."""
    built, errors = [], []
    for reference in references:
        try:
            cls, code = classes.custom(reference, source)
            if issubclass(cls, PreTrainedTokenizer):
                cls = adapt_tokenizer_class(cls, code.source, classes.shims)
            tokenizer = cls.from_pretrained(source.small_files)
            built.append((tokenizer, tokenizer.encode(_PLAIN_TEXT), round_trips(tokenizer)))
        except Exception as error:
            errors.append(error)
    if not built:
        raise errors[0]
    slow, fast = built[0], built[-1]
    if slow[2] and slow[1:] != fast[1:] and classes.shims.apply("slow tokenizer"):
        log.info("Using the slow tokenizer, because the fast one disagrees with it")
        return slow[0]
    return fast[0]


def _honour_saved_flags(tokenizer: Any, saved: dict[str, Any], classes: ModelClasses) -> None:
    """Llama-style fast classes rebuilt their post-processor from these two flags."""
    if "add_bos_token" not in saved or "Llama" not in saved.get("tokenizer_class", ""):
        return
    bos, eos = bool(saved["add_bos_token"]), bool(saved.get("add_eos_token"))
    plain = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    wanted = [tokenizer.bos_token_id] * bos + plain + [tokenizer.eos_token_id] * eos
    if tokenizer.encode(_PLAIN_TEXT) != wanted and classes.shims.apply("add_bos_token"):
        tokenizer.add_bos_token, tokenizer.add_eos_token = bos, eos
