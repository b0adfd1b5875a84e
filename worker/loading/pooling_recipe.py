"""This module reads what a checkpoint is for, and how it turns a text into a vector or a score.

The files are those that sentence-transformers writes. `modules.json` lists the steps after the
transformer, and each step has a folder with its settings.
"""

from dataclasses import dataclass, field, replace
from typing import Any

from worker.errors import LoadError
from worker.loading.checkpoint import Checkpoint
from worker.options import Task, WorkerOptions

# Before its version 6, sentence-transformers had a switch for each mode. Their results are
# concatenated in this order.
_MODE_BY_SWITCH = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_KNOWN_STEPS = ("Transformer", "Pooling", "Dense", "Normalize", "LogitScore", "Dropout")
_ACTIVATIONS = ("Identity", "Sigmoid", "Tanh", "ReLU", "GELU", "SiLU")


@dataclass(frozen=True)
class DenseStep:
    """This linear layer follows the pooling. Its weights lie in a folder of their own."""

    checkpoint: Checkpoint
    activation: str  # This names a class of `torch.nn`.


@dataclass(frozen=True)
class PoolerConfig:
    """A pooler config is the recipe for all that is done before and after the transformer."""

    task: Task
    prompts: dict[str, str] = field(default_factory=dict)  # These prefixes go by their names.
    default_prompt: str = ""
    max_length: int | None = None
    lowercases: bool = False

    # An embedder pools the hidden states of the tokens.
    modes: tuple[str, ...] = ()
    pools_prompt: bool = True
    dense_steps: tuple[DenseStep, ...] = ()
    normalizes: bool = False

    # A reranker has a classifier with one output, or else compares the logits of "yes" and "no".
    answer_token_ids: tuple[int, ...] = ()
    activation: str = "Identity"

    @property
    def auto_class(self) -> str:
        """Return the name of the class by which transformers would load the model."""
        if self.task == "embed":
            return "AutoModel"
        if self.answer_token_ids:
            return "AutoModelForCausalLM"
        return "AutoModelForSequenceClassification"


def find_task(checkpoint: Checkpoint, options: WorkerOptions) -> Task:
    """Return the task that --task names, or else the one that the checkpoint was saved for."""
    if options.task != "auto":
        return options.task
    if checkpoint.gguf:
        return "generate"
    saved_as = checkpoint.read_json("config_sentence_transformers.json").get("model_type")
    architectures = checkpoint.read_json("config.json").get("architectures")
    if saved_as == "CrossEncoder" or "ForSequenceClassification" in str(architectures):
        return "rerank"
    if options.pooling or (checkpoint.folder / "modules.json").is_file():
        return "embed"
    return "generate"


def read_recipe(checkpoint: Checkpoint, task: Task, pooling: str | None) -> PoolerConfig:
    """Return a checkpoint's recipe. `pooling` is the value of --pooling, which overrides it."""
    settings = checkpoint.read_json("config_sentence_transformers.json")
    text_settings = checkpoint.read_json("sentence_bert_config.json")
    prompts = settings.get("prompts") or {}
    recipe = PoolerConfig(
        task,
        prompts,
        default_prompt=prompts.get(settings.get("default_prompt_name"), ""),
        max_length=text_settings.get("max_seq_length"),
        lowercases=bool(text_settings.get("do_lower_case")),
    )
    for step in _read_steps(checkpoint):
        recipe = _with_step(recipe, checkpoint, step)

    if task == "rerank":
        if recipe.modes:
            raise LoadError(
                f"{checkpoint.name} pools its tokens, which no supported reranker does."
            )
        return replace(recipe, activation=_score_activation(checkpoint, settings))
    if pooling:
        is_bare = not recipe.modes
        mode = "lasttoken" if pooling == "last" else pooling
        return replace(recipe, modes=(mode,), normalizes=recipe.normalizes or is_bare)
    if not recipe.modes:
        raise LoadError(
            f"{checkpoint.name} does not say how to pool its tokens, as a modules.json would. "
            "Give --pooling mean, cls or last, as its model card says."
        )
    return recipe


def _read_steps(checkpoint: Checkpoint) -> list[dict[str, Any]]:
    steps = checkpoint.read_json_value("modules.json", default=[])
    if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
        raise LoadError(f"modules.json of {checkpoint.name} is not a list of objects.")
    return steps


def _with_step(recipe: PoolerConfig, checkpoint: Checkpoint, step: dict[str, Any]) -> PoolerConfig:
    package, _, kind = str(step.get("type")).rpartition(".")
    folder = str(step.get("path") or "")
    is_in_place = not folder if kind == "Transformer" else not recipe.normalizes
    if (
        not package.startswith("sentence_transformers.")
        or kind not in _KNOWN_STEPS
        or not is_in_place
    ):
        raise LoadError(
            f"modules.json of {checkpoint.name} has the step {step.get('type')} in "
            f"{folder or 'its own folder'}, which Tokenwell does not implement there."
        )
    if kind in ("Transformer", "Dropout"):
        return recipe
    if kind == "Normalize":
        return replace(recipe, normalizes=True)

    config = checkpoint.read_json(f"{folder}/config.json")
    if not config:
        raise LoadError(f"{checkpoint.name} lacks {folder}/config.json, which modules.json names.")
    if kind == "LogitScore":
        token_ids = (config["true_token_id"], config.get("false_token_id"))
        return replace(recipe, answer_token_ids=tuple(i for i in token_ids if i is not None))
    if kind == "Dense":
        activation = _activation_name(checkpoint, config.get("activation_function") or "Tanh")
        if config.get("use_residual"):
            raise LoadError(
                f"{folder} of {checkpoint.name} has a residual, which is not supported."
            )
        weights = Checkpoint(f"{checkpoint.name}/{folder}", checkpoint.folder / folder)
        return replace(recipe, dense_steps=(*recipe.dense_steps, DenseStep(weights, activation)))
    modes = _pooling_modes(config)
    if not modes or not set(modes) <= set(_MODE_BY_SWITCH.values()):
        raise LoadError(f"{folder}/config.json of {checkpoint.name} names no known pooling mode.")
    return replace(recipe, modes=modes, pools_prompt=config.get("include_prompt", True))


def _pooling_modes(config: dict[str, Any]) -> tuple[str, ...]:
    named = config.get("pooling_mode")
    if named:
        return (named,) if isinstance(named, str) else tuple(named)
    return tuple(mode for switch, mode in _MODE_BY_SWITCH.items() if config.get(switch))


def _score_activation(checkpoint: Checkpoint, settings: dict[str, Any]) -> str:
    """Return what a reranker applies to its logit. The setting has moved twice."""
    config = checkpoint.read_json("config.json")
    path = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    return _activation_name(checkpoint, path or "Sigmoid")


def _activation_name(checkpoint: Checkpoint, class_path: str) -> str:
    name = class_path.rpartition(".")[2]
    if name not in _ACTIVATIONS:
        raise LoadError(f"{checkpoint.name} names the activation {class_path}, which is unknown.")
    return name
