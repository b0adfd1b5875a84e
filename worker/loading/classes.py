"""Which config and model classes a checkpoint needs. All custom code is reached through here."""

import logging
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import configuration_auto, modeling_auto

from worker.compat.configs import age_config, build_config
from worker.compat.flash import choose_plain_attention
from worker.compat.generation import adapt_generation
from worker.compat.imports import CustomCode
from worker.compat.models import adapt_model_class
from worker.compat.shims import Shims
from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.config_errors import explaining_config_errors, require_types
from worker.loading.introspection import CausalModel
from worker.quantization.formats import find_scheme

log = logging.getLogger(__name__)

_OTHER_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModel")


class ModelClasses:
    def __init__(self, checkpoint: Checkpoint, trusted: bool) -> None:
        self.checkpoint = checkpoint
        self.trusted = trusted
        self.shims = Shims()
        self.values = checkpoint.read_json("config.json")
        if not self.values:
            raise checkpoint.lacking("has no config.json, so it is not a checkpoint")
        require_types(checkpoint.name, self.values)
        self.scheme = find_scheme(checkpoint)
        if self.values.get("quantization_bit"):  # or its code would build layers that need CUDA
            self.values["quantization_bit"] = 0
        self._code: dict[Path, CustomCode] = {}
        self._find = cache(Checkpoint.find)
        self.model_code: CustomCode | None = None
        auto_map = self.values.get("auto_map") or {}
        with explaining_config_errors(checkpoint.name, self.values):
            self.config = self._config(auto_map.get("AutoConfig"))
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)  # the codes are read in layouts.py
        self.model = self._model_class(auto_map)

    def custom(self, reference: str, source: Checkpoint | None = None) -> tuple[Any, CustomCode]:
        """Import a class named in an `auto_map`, which may point into another repository.

        `source` is where the map was found, if not in the model's own folder.
        """
        if not self.trusted:
            raise self.distrust()
        repository, _, name = reference.rpartition("--")
        file = f"{name.rpartition('.')[0]}.py"
        # save_pretrained copies the code but keeps the prefix.
        near = (c for c in (source, self.checkpoint) if c and (c.folder / file).is_file())
        home = next(near, None) or (self._find(repository) if repository else self.checkpoint)
        if home.folder not in self._code:
            where = f"{home.name} at revision {home.commit}" if home.commit else str(home.folder)
            log.warning("Running the checkpoint's own code (%s) from %s", name, where)
            self._code[home.folder] = CustomCode(home.folder, self.shims)
        return self._code[home.folder].find_class(name), self._code[home.folder]

    def cache_maker(self, model: CausalModel) -> Callable[[], object]:
        if self.model_code:
            return self.model_code.new_cache
        return partial(transformers.DynamicCache, config=model.config.get_text_config())

    def distrust(self) -> LoadError:
        return LoadError(
            f"{self.checkpoint.name} needs its own code, which --no-trust-remote-code forbids."
        )

    def _config(self, reference: str | None) -> Any:
        kind = self.values.get("model_type")
        built_in = kind in configuration_auto.CONFIG_MAPPING
        if reference and (self.trusted or not built_in):
            cls, code = self.custom(reference)
            return build_config(cls, self.values, code, self.shims)
        if not built_in:
            raise LoadError(
                f"transformers {transformers.__version__} does not know the model type {kind!r}, "
                f"and {self.checkpoint.name} brings no code for it."
            )
        return transformers.AutoConfig.from_pretrained(
            self.checkpoint.small_files, trust_remote_code=False
        )

    def _model_class(self, auto_map: dict[str, str]) -> Any:
        if getattr(self.config, "is_encoder_decoder", False):
            raise self._not_causal("an encoder-decoder model")
        reference = auto_map.get("AutoModelForCausalLM")
        built_in = type(self.config) in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING
        if not reference and not built_in:
            others = [auto_map[name] for name in _OTHER_AUTO_CLASSES if name in auto_map]
            reference = others[0] if others and self.shims.apply("auto class") else None
        if reference and (self.trusted or not built_in):
            cls, self.model_code = self.custom(reference)
            age_config(self.config, self.values, self.model_code, self.shims)
            choose_plain_attention(self.config, self.model_code.source, self.shims)
            settings = self.checkpoint.read_json("generation_config.json") or self.values
            adapt_generation(self.model_code, settings, self.shims)
            return adapt_model_class(cls, self.model_code, self.shims)
        # BERT and its kin have a causal class too, which their weights were not trained for.
        architecture = (self.values.get("architectures") or [self.config.model_type])[0]
        encoder = getattr(self.config, "is_decoder", True) is False and (
            type(self.config) in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING
        )
        if not built_in or encoder or "Classification" in architecture:
            raise self._not_causal(f"a {architecture}")
        cls = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING[type(self.config)]
        if cls.config_class == self.config.sub_configs.get("text_config"):
            self.config = self.config.get_text_config()
        return cls

    def _not_causal(self, what: str) -> LoadError:
        return LoadError(f"{self.checkpoint.name} is {what}, not a causal language model.")
