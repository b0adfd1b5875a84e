"""A pooling model runs the checkpoint's own forward on a padded batch, and pools the result."""

import inspect
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from worker.errors import LoadError
from worker.loading.model import LoadedModel
from worker.loading.pooling_recipe import DenseStep, PoolerConfig
from worker.loading.weights import read_weights
from worker.pooling.job import PoolingInput
from worker.sampling.params import FloatArray


class PoolingModel:
    """This gives a vector for each input of an embedder, and one score for each of a reranker."""

    def __init__(self, loaded: LoadedModel, recipe: PoolerConfig, pad_token_id: int) -> None:
        self._model = loaded.model
        self._recipe = recipe
        self._pad_token_id = pad_token_id
        self._device = loaded.plan.device_of("")
        self._parameters = inspect.signature(loaded.model.forward).parameters
        layers = [layer for step in recipe.dense_steps for layer in _dense_layers(step)]
        self._head = nn.Sequential(*layers, getattr(nn, recipe.activation)()).to(self._device)

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[PoolingInput]) -> FloatArray:
        """Return a row for each input, before any normalization. Padding goes on the right."""
        lengths = torch.tensor([len(each.token_ids) for each in inputs])
        width = int(lengths.max())
        token_ids = np.full((len(inputs), width), self._pad_token_id, np.int64)
        type_ids = np.zeros_like(token_ids)
        for row, each in enumerate(inputs):
            token_ids[row, : len(each.token_ids)] = each.token_ids
            if each.type_ids is not None:
                type_ids[row, : len(each.type_ids)] = each.type_ids
        positions = torch.arange(width)
        is_token = positions < lengths[:, None]

        tensors = {"input_ids": torch.from_numpy(token_ids), "attention_mask": is_token.long()}
        if "token_type_ids" in self._parameters and inputs[0].type_ids is not None:
            tensors["token_type_ids"] = torch.from_numpy(type_ids)
        arguments: dict[str, object] = {name: t.to(self._device) for name, t in tensors.items()}
        if "use_cache" in self._parameters:
            arguments["use_cache"] = False

        if self._recipe.task == "embed":
            num_unpooled = torch.tensor([each.num_unpooled for each in inputs])
            is_pooled = is_token & (positions >= torch.minimum(num_unpooled, lengths - 1)[:, None])
            hidden = self._model(**arguments)[0].float()
            pooled = [
                _pool(mode, hidden, is_pooled.to(hidden.device)) for mode in self._recipe.modes
            ]
            rows = torch.cat(pooled, 1)
        elif self._recipe.answer_token_ids:
            rows = self._answer_logits(arguments, lengths - 1)
        else:
            rows = self._model(**arguments)[0].float()
        result: FloatArray = self._head(rows.to(self._device)).cpu().numpy()
        return result

    def _answer_logits(self, arguments: dict[str, object], last_positions: Tensor) -> Tensor:
        """Return the logit of "yes" after each input, less that of "no" if there is one."""
        if "logits_to_keep" in self._parameters:
            kept_positions, last_positions = last_positions.unique(return_inverse=True)
            arguments["logits_to_keep"] = kept_positions.to(self._device)
        logits = self._model(**arguments)[0][torch.arange(len(last_positions)), last_positions]
        answers: Tensor = logits[:, list(self._recipe.answer_token_ids)].float()
        return answers[:, :1] - answers[:, 1:].sum(1, keepdim=True)


def _pool(mode: str, hidden: Tensor, is_pooled: Tensor) -> Tensor:
    """Reduce [inputs, tokens, width] to [inputs, width], in one of sentence-transformers' modes."""
    rows = torch.arange(len(hidden), device=hidden.device)
    ranks = torch.arange(1, hidden.shape[1] + 1, device=hidden.device)
    if mode == "cls":
        return hidden[rows, is_pooled.int().argmax(1)]
    if mode == "lasttoken":
        return hidden[rows, (is_pooled * ranks).argmax(1)]
    if mode == "max":
        return hidden.masked_fill(~is_pooled[..., None], -torch.inf).amax(1)
    weights = (is_pooled * ranks if mode == "weightedmean" else is_pooled).float()
    sums = torch.bmm(weights[:, None], hidden)[:, 0]
    divisors = weights.sum(1, keepdim=True)
    return sums / (divisors.sqrt() if mode == "mean_sqrt_len_tokens" else divisors)


def _dense_layers(step: DenseStep) -> list[nn.Module]:
    weights = read_weights(step.checkpoint.fetch_weights())
    if not {"linear.weight"} <= weights.keys() <= {"linear.weight", "linear.bias"}:
        raise LoadError(f"{step.checkpoint.name} does not hold the weights of one linear layer.")
    num_outputs, num_inputs = weights["linear.weight"].shape
    linear = nn.Linear(num_inputs, num_outputs, bias="linear.bias" in weights)
    linear.load_state_dict({name.removeprefix("linear."): each for name, each in weights.items()})
    return [linear, getattr(nn, step.activation)()]
