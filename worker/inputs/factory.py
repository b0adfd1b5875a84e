"""An intake for the model, and one for each adapter."""

from typing import Any

from worker.inputs.legacy_chat import find_chat_format
from worker.inputs.processor import InputProcessor
from worker.inputs.renderer import ChatRenderer, read_template
from worker.loading.classes import ModelClasses
from worker.loading.introspection import CausalModel
from worker.loading.tokenizer import load_tokenizer
from worker.lora.weights import LoRAAdapter
from worker.options import WorkerOptions
from worker.sources import ModelSources
from worker.tokenizer import Tokenizer


class InputProcessorFactory:
    """Whatever can fail without the weights fails when this is made."""

    def __init__(
        self, classes: ModelClasses, sources: ModelSources, options: WorkerOptions
    ) -> None:
        self._classes, self._sources, self._options = classes, sources, options
        self._template = read_template(options.chat_template) if options.chat_template else None
        self._served = [*[None] * (sources.default is None), *sources.adapters]
        homes = [sources.tokenizer_of(adapter) for adapter in self._served]
        loaded = {home: load_tokenizer(classes, home) for home in dict.fromkeys(homes)}
        self.hf_tokenizer = loaded[homes[0]]
        self._tokenizers = [
            self.hf_tokenizer if _alike(loaded[home], self.hf_tokenizer) else loaded[home]
            for home in homes
        ]

    def build(
        self, model: CausalModel, vocabularies: list[int], context: int
    ) -> dict[str, InputProcessor]:
        """By name, the default first. `vocabularies` has the base's, then each adapter's."""
        built: dict[object, InputProcessor] = {}  # each takes seconds at a large vocabulary
        input_processors = {}
        for adapter, hf_tokenizer in zip(self._served, self._tokenizers, strict=True):
            index = self._sources.adapters.index(adapter) + 1 if adapter else 0
            settings = self._settings(adapter)
            if (key := (id(hf_tokenizer), vocabularies[index], str(settings))) not in built:
                tokenizer = Tokenizer(hf_tokenizer, vocabularies[index])
                built[key] = self._input_processor(model, tokenizer, settings, context)
            name = adapter.name if adapter else self._options.model_path
            input_processors[name] = built[key].for_adapter(index)
        return input_processors

    def _settings(self, adapter: LoRAAdapter | None) -> dict[str, Any]:
        """As in transformers, config.json's generation settings count if there is no other file."""
        homes = [*([adapter.checkpoint] if adapter else []), self._sources.base]
        files = (home.read_json("generation_config.json") for home in homes)
        return next(filter(None, files), self._classes.values)

    def _input_processor(
        self, model: CausalModel, tokenizer: Tokenizer, settings: dict[str, Any], context: int
    ) -> InputProcessor:
        native = find_chat_format(model, tokenizer, settings) if self._classes.model_code else None
        configs = (settings, self._classes.values, vars(model.config.get_text_config()))
        declared = [tokenizer.hf_tokenizer.eos_token_id, *(c.get("eos_token_id") for c in configs)]
        ids = [i for value in declared for i in (value if isinstance(value, list) else [value])]
        ends = {i for i in ids if isinstance(i, int) and 0 <= i < tokenizer.vocab_size}
        chat = ChatRenderer(
            tokenizer, self._template, native, ends, not self._options.allow_control_tokens
        )
        return InputProcessor(tokenizer, chat, settings, ends, context)


def _alike(a: Any, b: Any) -> bool:
    def traits(t: Any) -> object:
        return t.get_vocab(), t.chat_template, t.special_tokens_map, t.encode("A well.")

    return a is b or traits(a) == traits(b)
