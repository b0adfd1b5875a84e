"""This module finds the config class and the model class that a checkpoint needs.

All of a checkpoint's custom code ("remote code") is imported through here.
"""

import copy
import logging
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto.configuration_auto import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    MODEL_FOR_MASKED_LM_MAPPING,
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    MODEL_MAPPING,
)

from worker.compat.configs import build_custom_config, restore_old_attributes
from worker.compat.flash import choose_plain_attention
from worker.compat.generation import adapt_generation
from worker.compat.imports import CustomCode
from worker.compat.models import adapt_model_class
from worker.compat.shims import Shims
from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.loading.config_errors import explaining_config_errors, require_types
from worker.loading.gguf.config import read_config, read_scheme
from worker.loading.introspection import CausalModel
from worker.loading.wrappers import without_towers
from worker.quantization.scheme import find_scheme

log = logging.getLogger(__name__)

_CAUSAL = "AutoModelForCausalLM"
_MAPPING_BY_AUTO_CLASS = {
    "AutoModel": MODEL_MAPPING,
    "AutoModelForSequenceClassification": MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    "AutoModelForImageTextToText": MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
}
# Some checkpoints, such as ChatGLM's, register their causal model only under one of these.
_OTHER_AUTO_CLASSES = ("AutoModelForSeq2SeqLM", "AutoModel")


class ModelClasses:
    """This holds a checkpoint's config and model class, from transformers or from custom code.

    Custom code wins over a built-in class if it is `trusted`, unless `prefer_built_in` is set. A
    multimodal model's class builds no towers, unless `with_towers` is set. An embedder or a
    reranker has another `auto_class`.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        trusted: bool,
        *,
        prefer_built_in: bool = False,
        with_towers: bool = False,
        auto_class: str = _CAUSAL,
    ) -> None:
        self.checkpoint = checkpoint
        self.opened_at_ns = time.time_ns()  # No file of the checkpoint was read before this.
        self.trusted = trusted
        self._prefers_custom_code = trusted and not prefer_built_in
        self._with_towers = with_towers
        self._auto_class = auto_class
        self.shims = Shims()
        self.model_code: CustomCode | None = None  # It stays None for a built-in model class.
        self.is_mtp_layer = False  # mtp.py sets this in a copy that stands for the MTP layer alone.
        self._code_by_folder: dict[Path, CustomCode] = {}
        self._find_repository = cache(Checkpoint.find)

        self.config_json = _read_config_json(checkpoint)
        if not self.config_json:
            raise checkpoint.missing_file_error("has no config.json, so it is not a checkpoint")
        require_types(checkpoint.name, self.config_json)
        self.scheme = read_scheme(checkpoint.gguf) if checkpoint.gguf else find_scheme(checkpoint)
        if self.config_json.get("quantization_bit"):
            # Otherwise ChatGLM's code would build its own quantized layers, which need CUDA.
            self.config_json["quantization_bit"] = 0

        auto_map = self.config_json.get("auto_map") or {}
        with explaining_config_errors(checkpoint.name, self.config_json):
            self.config = self._load_config(auto_map.get("AutoConfig"))
        # Tokenwell reads quantized matrices itself, so transformers must not start a quantizer.
        for config in (self.config, self.config.get_text_config()):
            vars(config).pop("quantization_config", None)
        self.model_class = self._find_model_class(auto_map)

    def is_unused(self, parameter_name: str) -> bool:
        """True for BERT's pooler in an embedder, which pools by itself. It may be missing."""
        return self._auto_class == "AutoModel" and parameter_name.startswith("pooler.")

    @property
    def code_folders(self) -> list[Path]:
        """Return the folders from which custom code has been imported."""
        return list(self._code_by_folder)

    def import_custom_class(
        self, reference: str, source: Checkpoint | None = None
    ) -> tuple[Any, CustomCode]:
        """Import a class that an `auto_map` names, and return it with the code that defines it.

        A reference is "module.Class", or "owner/repository--module.Class" for another repository.
        `source` is the checkpoint in which the map was found, if that is not the model's own.
        """
        if not self.trusted:
            raise self.untrusted_code_error()
        repository, _, class_path = reference.rpartition("--")
        module_name, _, _ = class_path.rpartition(".")
        owner = self._checkpoint_with_code(f"{module_name}.py", repository, source)
        if owner.folder not in self._code_by_folder:
            origin = f"{owner.name} at revision {owner.commit}" if owner.commit else owner.folder
            log.warning("Running the checkpoint's own code (%s) from %s", class_path, origin)
            self._code_by_folder[owner.folder] = CustomCode(owner.folder, self.shims)
        code = self._code_by_folder[owner.folder]
        return code.find_class(class_path), code

    def cache_factory(self, model: CausalModel) -> Callable[[], object]:
        """Return a function that makes an empty KV cache of the kind that the model expects."""
        if self.model_code:
            return self.model_code.new_cache
        return partial(transformers.DynamicCache, config=model.config.get_text_config())

    def untrusted_code_error(self) -> LoadError:
        return LoadError(
            f"{self.checkpoint.name} needs its own code, which --no-trust-remote-code forbids."
        )

    def _checkpoint_with_code(
        self, file: str, repository: str, source: Checkpoint | None
    ) -> Checkpoint:
        """Return the checkpoint from which to import a file of custom code.

        A local copy wins, because `save_pretrained` copies the code but leaves the reference.
        """
        for checkpoint in (source, self.checkpoint):
            if checkpoint is not None and (checkpoint.folder / file).is_file():
                return checkpoint
        if repository:
            return self._find_repository(repository)
        return self.checkpoint

    def _load_config(self, reference: str | None) -> PreTrainedConfig:
        model_type = self.config_json.get("model_type")
        is_built_in = model_type in CONFIG_MAPPING
        if reference and (self._prefers_custom_code or not is_built_in):
            config_class, code = self.import_custom_class(reference)
            return build_custom_config(config_class, self.config_json, code, self.shims)
        if not is_built_in:
            raise LoadError(
                f"transformers {transformers.__version__} does not know the model type "
                f"{model_type!r}, and {self.checkpoint.name} brings no code for it."
            )
        if self.checkpoint.gguf:
            return CONFIG_MAPPING[model_type].from_dict(copy.deepcopy(self.config_json))
        return transformers.AutoConfig.from_pretrained(
            self.checkpoint.utf8_folder, trust_remote_code=False
        )

    def _find_model_class(self, auto_map: dict[str, str]) -> Any:
        if getattr(self.config, "is_encoder_decoder", False):
            raise self._not_causal_error("an encoder-decoder model")
        if self._auto_class != _CAUSAL:
            return self._class_for_other_task(auto_map.get(self._auto_class))
        is_built_in = type(self.config) in MODEL_FOR_CAUSAL_LM_MAPPING
        reference = auto_map.get("AutoModelForCausalLM")
        if not reference and not is_built_in:
            reference = self._reference_under_other_auto_class(auto_map)
        if reference and (self._prefers_custom_code or not is_built_in):
            return self._custom_model_class(reference)

        return self._built_in_model_class()

    def _class_for_other_task(self, reference: str | None) -> Any:
        built_in = _MAPPING_BY_AUTO_CLASS[self._auto_class].get(type(self.config), None)
        if reference and (self._prefers_custom_code or built_in is None):
            return self._custom_model_class(reference)
        if built_in is None:
            raise LoadError(f"{self.checkpoint.name} has no class for {self._auto_class}.")
        return built_in

    def _built_in_model_class(self) -> Any:
        config_class = type(self.config)
        architectures = self.config_json.get("architectures") or [self.config.model_type]
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(config_class, None)
        if model_class is None:
            model_class = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(config_class, None)
        if model_class is None or self._is_encoder() or "Classification" in architectures[0]:
            hint = " To serve its embeddings, give --pooling." if self._is_encoder() else ""
            raise self._not_causal_error(f"a {architectures[0]}", hint)

        text_config = self.config.get_text_config()
        if text_config is self.config:
            return model_class
        if model_class.config_class is type(text_config):
            # transformers itself loads only the language model of this multimodal checkpoint.
            self.config = text_config
            return model_class
        return model_class if self._with_towers else without_towers(model_class)

    def _reference_under_other_auto_class(self, auto_map: dict[str, str]) -> str | None:
        for auto_class in _OTHER_AUTO_CLASSES:
            if auto_class in auto_map:
                return auto_map[auto_class] if self.shims.apply("auto class") else None
        return None

    def _custom_model_class(self, reference: str) -> Any:
        """Import the checkpoint's model class, and adapt it and the config to this transformers."""
        model_class, code = self.import_custom_class(reference)
        self.model_code = code
        restore_old_attributes(self.config, self.config_json, code, self.shims)
        choose_plain_attention(self.config, code.source, self.shims)
        generation_settings = (
            self.checkpoint.read_json("generation_config.json") or self.config_json
        )
        adapt_generation(code, generation_settings, self.shims)
        return adapt_model_class(model_class, code, self.shims)

    def _is_encoder(self) -> bool:
        """True for BERT and its kin, whose weights were not trained for their causal class."""
        is_decoder = getattr(self.config, "is_decoder", True)
        return is_decoder is False and type(self.config) in MODEL_FOR_MASKED_LM_MAPPING

    def _not_causal_error(self, description: str, hint: str = "") -> LoadError:
        name = self.checkpoint.name
        return LoadError(f"{name} is {description}, not a causal language model.{hint}")


def _read_config_json(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.gguf:
        return read_config(checkpoint.gguf)
    return checkpoint.read_json("config.json")


def built_in_namesake(checkpoint: Checkpoint) -> str | None:
    """Return the name of the checkpoint's custom model class, if transformers has that class too.

    The model type alone would not do, because a changed model often keeps its ancestor's type.
    """
    config_json = checkpoint.read_json("config.json")
    reference = (config_json.get("auto_map") or {}).get("AutoModelForCausalLM", "")
    class_name: str = reference.rpartition(".")[2]
    if MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config_json.get("model_type")) == class_name:
        return class_name
    return None
