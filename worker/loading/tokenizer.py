"""Loading the tokenizer, and choosing between a checkpoint's slow and fast classes."""

import logging
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizer

from worker.compat.tokenizers import adapt_tokenizer_class
from worker.errors import LoadError, MissingPackageError, summary
from worker.loading.classes import Classes

log = logging.getLogger(__name__)

_PLAIN_TEXT = "The well is 42 metres deep, and it never runs dry."


def round_trips(tokenizer: Any) -> bool:
    ids = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    text = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    return bool(text.strip() == _PLAIN_TEXT)


def load_tokenizer(classes: Classes) -> Any:
    saved = classes.checkpoint.read_json("tokenizer_config.json")
    auto_map = saved.get("auto_map") or classes.values.get("auto_map") or {}
    references = auto_map.get("AutoTokenizer", []) if isinstance(auto_map, dict) else auto_map
    references = [references] if isinstance(references, str) else [r for r in references if r]
    if references and classes.trusted:
        tokenizer = _custom(classes, references)
    else:
        tokenizer = _built_in(classes, bool(references))
    if classes.model_code is not None and getattr(tokenizer, "is_fast", False):
        _honour_saved_flags(tokenizer, saved, classes)
    if not tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False):
        raise LoadError(f"{classes.checkpoint.name} has no usable tokenizer files.")
    return tokenizer


def _built_in(classes: Classes, has_own_class: bool) -> Any:
    if has_own_class and not (classes.checkpoint.folder / "tokenizer.json").is_file():
        raise classes.distrust()
    # Given the config, AutoTokenizer has no reason to look at the checkpoint's code.
    return AutoTokenizer.from_pretrained(
        classes.checkpoint.folder, config=classes.config, trust_remote_code=False
    )


def _custom(classes: Classes, references: list[str]) -> Any:
    """`references` has the slow class first. The fast one is taken only if it agrees with it."""
    built, errors = [], []
    for reference in references:
        try:
            cls, code = classes.custom(reference)
            if issubclass(cls, PreTrainedTokenizer):
                cls = adapt_tokenizer_class(cls, code.source, classes.shims)
            tokenizer = cls.from_pretrained(classes.checkpoint.folder)
            built.append((tokenizer, tokenizer.encode(_PLAIN_TEXT), round_trips(tokenizer)))
        except Exception as error:
            errors.append(error)
    if not built:
        if isinstance(errors[0], MissingPackageError):
            raise errors[0]
        raise LoadError(f"The tokenizer cannot be built: {summary(errors[0])}") from errors[0]
    slow, fast = built[0], built[-1]
    if slow[2] and slow[1:] != fast[1:] and classes.shims.apply("slow tokenizer"):
        log.info("Using the slow tokenizer, because the fast one disagrees with it")
        return slow[0]
    return fast[0]


def _honour_saved_flags(tokenizer: Any, saved: dict[str, Any], classes: Classes) -> None:
    """Llama-style fast classes rebuilt their post-processor from these two flags."""
    if "add_bos_token" not in saved or "Llama" not in saved.get("tokenizer_class", ""):
        return
    bos, eos = bool(saved["add_bos_token"]), bool(saved.get("add_eos_token"))
    plain = tokenizer.encode(_PLAIN_TEXT, add_special_tokens=False)
    wanted = [tokenizer.bos_token_id] * bos + plain + [tokenizer.eos_token_id] * eos
    if tokenizer.encode(_PLAIN_TEXT) != wanted and classes.shims.apply("add_bos_token"):
        tokenizer.add_bos_token, tokenizer.add_eos_token = bos, eos
