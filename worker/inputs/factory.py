"""This module builds an input processor for the model, and one for each LoRA adapter."""

from collections.abc import Iterable

from worker.inputs.images import ImageEncoder
from worker.inputs.legacy_chat import find_legacy_chat_format
from worker.inputs.processor import InputProcessor
from worker.inputs.renderer import ChatRenderer, load_chat_template
from worker.inputs.template_file import TemplateSources
from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.introspection import CausalModel
from worker.loading.tokenizer import load_tokenizer
from worker.lora.weights import LoRAAdapter
from worker.options import WorkerOptions
from worker.request_types.json_values import Json
from worker.sources import ModelSources
from worker.tokenizer import HFTokenizer, Tokenizer

_BASE_MODEL_INDEX = 0  # The adapters are numbered from 1.
_SAMPLE_TEXT = "A well."


class InputProcessorFactory:
    """The factory works in two steps, so that a bad tokenizer or chat template fails early.

    The constructor loads all that needs no weights. `build` runs once the model is loaded.
    """

    def __init__(
        self, classes: ModelClasses, sources: ModelSources, options: WorkerOptions
    ) -> None:
        self._classes = classes
        self._sources = sources
        self._options = options
        self._shared_processors: dict[tuple[int, int, str], InputProcessor] = {}
        # Every processor gets these two, which are known once the runner has been chosen.
        self.measures_system_prompts = False
        self.image_encoder: ImageEncoder | None = None
        self._template_override: TemplateSources | None = None
        if options.chat_template:
            self._template_override = load_chat_template(options.chat_template)

        # The first of these is the default, and None stands for the base model. That is not
        # served if the model's path is itself an adapter.
        self._served_adapters: list[LoRAAdapter | None] = [*sources.adapters]
        if sources.default_adapter is None:
            self._served_adapters.insert(0, None)
        self._hf_tokenizers = self._load_tokenizers()
        self.hf_tokenizer = self._hf_tokenizers[0]

    def build(
        self, model: CausalModel, vocab_sizes: list[int], max_model_len: int
    ) -> dict[str, InputProcessor]:
        """Return the input processor of each served model by its name, with the default first.

        `vocab_sizes` has the size of the base model's vocabulary, and then that of each adapter.
        """
        processors_by_name = {}
        for adapter, hf_tokenizer in zip(self._served_adapters, self._hf_tokenizers, strict=True):
            if adapter is None:
                name = self._options.model_path
                adapter_index = _BASE_MODEL_INDEX
            else:
                name = adapter.name
                adapter_index = self._sources.adapters.index(adapter) + 1
            vocab_size = vocab_sizes[adapter_index]
            shared = self._processor_for(model, adapter, hf_tokenizer, vocab_size, max_model_len)
            processors_by_name[name] = shared.for_adapter(adapter_index)
        return processors_by_name

    def build_for_new_adapter(
        self, model: CausalModel, adapter: LoRAAdapter, like: InputProcessor
    ) -> InputProcessor:
        """Return a processor for an adapter that has the vocabulary of another processor."""
        hf_tokenizer = self.hf_tokenizer
        checkpoint = self._sources.tokenizer_of(adapter)
        if checkpoint is adapter.checkpoint:
            own = load_tokenizer(self._classes, checkpoint)
            known = (each.tokenizer.hf_tokenizer for each in self._shared_processors.values())
            hf_tokenizer = next((each for each in known if _are_equivalent(own, each)), own)
        vocab_size = like.tokenizer.vocab_size
        return self._processor_for(model, adapter, hf_tokenizer, vocab_size, like.max_model_len)

    def _processor_for(
        self,
        model: CausalModel,
        adapter: LoRAAdapter | None,
        hf_tokenizer: HFTokenizer,
        vocab_size: int,
        max_model_len: int,
    ) -> InputProcessor:
        """A processor takes seconds to build at a large vocabulary, so adapters share one."""
        generation_config = self._read_generation_config(adapter)
        key = (id(hf_tokenizer), vocab_size, str(generation_config))
        if key not in self._shared_processors:
            tokenizer = Tokenizer(hf_tokenizer, vocab_size)
            processor = self._build_processor(model, tokenizer, generation_config, max_model_len)
            processor.measures_system_prompts = self.measures_system_prompts
            processor.image_encoder = self.image_encoder
            self._shared_processors[key] = processor
        return self._shared_processors[key]

    def _load_tokenizers(self) -> list[HFTokenizer]:
        """Return each served model's tokenizer. Any that equals the first is the same object."""
        loaded: dict[Checkpoint, HFTokenizer] = {}
        hf_tokenizers: list[HFTokenizer] = []
        for adapter in self._served_adapters:
            checkpoint = self._sources.tokenizer_of(adapter)
            if checkpoint not in loaded:
                loaded[checkpoint] = load_tokenizer(self._classes, checkpoint)
            hf_tokenizer = loaded[checkpoint]
            if hf_tokenizers and _are_equivalent(hf_tokenizer, hf_tokenizers[0]):
                hf_tokenizer = hf_tokenizers[0]
            hf_tokenizers.append(hf_tokenizer)
        return hf_tokenizers

    def _read_generation_config(self, adapter: LoRAAdapter | None) -> Json:
        """Return the adapter's generation_config.json, or else that of the base model.

        If there is neither, config.json holds the generation settings, as in transformers.
        """
        checkpoints = [self._sources.base]
        if adapter is not None:
            checkpoints.insert(0, adapter.checkpoint)
        for checkpoint in checkpoints:
            generation_config = checkpoint.read_json("generation_config.json")
            if generation_config:
                return generation_config
        return self._classes.config_json

    def _build_processor(
        self, model: CausalModel, tokenizer: Tokenizer, generation_config: Json, max_model_len: int
    ) -> InputProcessor:
        legacy_format = None
        if self._classes.model_code:
            legacy_format = find_legacy_chat_format(model, tokenizer, generation_config)
        configs = (
            generation_config,
            self._classes.config_json,
            vars(model.config.get_text_config()),
        )
        eos_ids = _collect_eos_ids(tokenizer, configs)
        renderer = ChatRenderer(
            tokenizer,
            self._template_override,
            legacy_format,
            eos_ids,
            escape_control_tokens=not self._options.allow_control_tokens,
            image_format=self.image_encoder.format if self.image_encoder else None,
        )
        return InputProcessor(tokenizer, renderer, generation_config, eos_ids, max_model_len)


def _collect_eos_ids(tokenizer: Tokenizer, configs: Iterable[Json]) -> set[int]:
    """Return every EOS id that the tokenizer or a config declares, if it is in the vocabulary."""
    declared_ids: list[object] = [tokenizer.hf_tokenizer.eos_token_id]
    for config in configs:
        value = config.get("eos_token_id")
        if isinstance(value, list):
            declared_ids.extend(value)
        else:
            declared_ids.append(value)

    eos_ids = set()
    for token_id in declared_ids:
        if isinstance(token_id, int) and 0 <= token_id < tokenizer.vocab_size:
            eos_ids.add(token_id)
    return eos_ids


def _are_equivalent(first: HFTokenizer, second: HFTokenizer) -> bool:
    """Return True if two tokenizers have the same vocabulary, chat template and special tokens."""
    if first is second:
        return True
    return (
        first.get_vocab() == second.get_vocab()
        and first.chat_template == second.chat_template
        and first.special_tokens_map == second.special_tokens_map
        and first.encode(_SAMPLE_TEXT) == second.encode(_SAMPLE_TEXT)
    )
