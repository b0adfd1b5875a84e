"""These functions compute what the server should give, with transformers' own code.

The benchmarks measure against them too.
"""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, PreTrainedModel

from worker.loading.checkpoint import Checkpoint
from worker.loading.classes import ModelClasses
from worker.loading.model import build_model, build_skeleton, read_model_weights
from worker.quantization.saved import SavedStack, SavedTensor
from worker.quantization.scales import bitsandbytes_functions, rounded_to_nf4

TOPICS = ("objects", "execmodel", "exceptions", "naming", "truth", "assignment", "import", "class")


def passages(path: str, count: int, length: int) -> list[list[int]]:
    """Return the token ids of some passages of Python's language reference."""
    tokenizer = AutoTokenizer.from_pretrained(path)
    texts = [" ".join(topics[name].replace("*", "").split()) for name in TOPICS[:count]]
    return [tokenizer.encode(text)[:length] for text in texts]


def load_reference(path: str, dtype: str, device: str) -> PreTrainedModel:
    """Load a model as a user of transformers would. bitsandbytes does any quantizing."""
    if dtype not in ("int4", "int8"):
        return AutoModelForCausalLM.from_pretrained(path, device_map=device, dtype=dtype)
    bitsandbytes_functions()
    config = BitsAndBytesConfig(
        load_in_8bit=dtype == "int8",
        load_in_4bit=dtype == "int4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=torch.bfloat16,
    )
    return AutoModelForCausalLM.from_pretrained(
        path, device_map=device, dtype=torch.bfloat16, quantization_config=config
    )


def dequantized_model(file: Path | str) -> nn.Module:
    """Return the transformers model that a GGUF file stands for, in float32."""
    classes = ModelClasses(Checkpoint.find(str(file)), trusted=False)
    weights = read_model_weights(classes, build_skeleton(classes))
    for name, weight in weights.items():
        if isinstance(weight, SavedTensor | SavedStack):
            weights[name] = weight.unpack()
    return build_model(classes, torch.float32, weights, lambda _: None)


@torch.inference_mode()
def reference_logits(model: nn.Module, texts: list[list[int]]) -> Tensor:
    """Return the logits of every position of the texts, from the model's plain forward."""
    rows = []
    for token_ids in texts:
        output = model(input_ids=torch.tensor([token_ids]), return_dict=True)
        rows.append(output.logits[0].float())
    return torch.cat(rows)


def with_exact_nf4(model: PreTrainedModel) -> PreTrainedModel:
    """Round a float32 model's linear weights to NF4's values, except those of its lm_head."""
    for module in model.modules():
        if isinstance(module, nn.Linear) and module is not model.get_output_embeddings():
            module.weight.data = rounded_to_nf4(module.weight.data)
    return model
