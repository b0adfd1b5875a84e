"""This module measures how much the model's predictions depend on each matrix's outputs.

It takes the gradient of the log-likelihood of tokens that are sampled from the model itself. The
square of that gradient is the Fisher information: a small error in an output adds about half of its
own square, times this, to the KL divergence.
"""

import logging
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.utils.logging import tqdm

from worker.calibration.lazy_model import LazyModel, Passages
from worker.calibration.output_hessian import OutputHessian, choose_block_size
from worker.errors import summarize_error
from worker.loading.introspection import find_embedding

log = logging.getLogger(__name__)

# A gradient comes from one sample of each token, so it is noisy. This exponent tempers it.
_WEIGHT_EXPONENT = 0.75


class Sensitivity(NamedTuple):
    """This is what the gradients say about one matrix's outputs."""

    by_token: Tensor  # This is their mean squared gradient, shaped [passages, tokens].
    output_hessian: OutputHessian


Sensitivities = dict[str, Sensitivity]  # The keys are the matrices' names.


def measure_sensitivities(model: LazyModel, passages: Passages) -> Sensitivities:
    """Return those of the matrices that see every token once, or none if there are no gradients."""
    log.info("Measuring how much each matrix matters, on %d tokens", sum(map(len, passages)))
    rows: dict[str, list[Tensor]] = defaultdict(list)
    modules = {}
    for name, module in model.model.named_modules():
        if name in model.quantizable:
            modules[name] = module
    widths = {name: model.quantizable[name].shape[0] for name in modules}
    block_size = choose_block_size(widths.values())
    hessians = {name: OutputHessian(width, block_size) for name, width in widths.items()}

    def record(name: str, gradient: Tensor) -> None:
        rows[name].append(gradient.square().mean(-1).flatten())
        hessians[name].add(gradient.reshape(-1, widths[name]))

    def watch(name: str, _module: nn.Module, _inputs: object, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(partial(record, name))

    with ExitStack() as hooks:
        hooks.enter_context(find_embedding(model.model).register_forward_hook(_with_gradient))
        for name, module in modules.items():
            hooks.enter_context(module.register_forward_hook(partial(watch, name)))
        generator = torch.Generator().manual_seed(0)
        try:
            for passage in tqdm(passages, desc="Measuring"):
                _backpropagate(model, passage, generator)
        except RuntimeError as error:  # Custom code may work in place, which autograd refuses.
            log.warning("All tokens count alike, for lack of gradients: %s", summarize_error(error))
            return {}

    sensitivities = {}
    for name, by_passage in rows.items():
        if list(map(len, by_passage)) == list(map(len, passages)):
            values = torch.stack(by_passage)
            if values.isfinite().all() and values.any():
                sensitivities[name] = Sensitivity(values, hessians[name])
    return sensitivities


def token_weights(sensitivity: Tensor) -> Tensor:
    """Return how much each token should count in a Hessian, in the order of `flatten`."""
    return (sensitivity.flatten() / sensitivity.mean()) ** _WEIGHT_EXPONENT


def _with_gradient(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
    """Return a copy that autograd follows, and that the model may still scale in place."""
    return embeddings.detach().requires_grad_().clone()


def _backpropagate(model: LazyModel, passage: list[int], generator: torch.Generator) -> None:
    input_ids = torch.tensor([passage])
    logits = model.model(input_ids=input_ids, use_cache=False, return_dict=True).logits[0]
    sampled = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)
    functional.cross_entropy(logits, sampled[:, 0], reduction="sum").backward()
