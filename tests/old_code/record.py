"""This script records the ids that old versions of transformers give, in recorded.json.

Run it once for each era, in an environment with that era's transformers:

pip install torch transformers==4.33.3 sentencepiece tiktoken protobuf "numpy<2"  # and 4.44.2
python -m tests.old_code.record
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoTokenizer
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from tests.old_code import recipes


def chat_ids(name, model, tokenizer):
    """Return the prompt that the family's own `chat()` would build, or None if it has none."""
    first, answer, last = (message["content"] for message in recipes.MESSAGES)
    if name == "alibi":
        settings = recipes.RECIPES[name].generation
        ids = []
        for message in recipes.MESSAGES:
            ids.append(settings[f"{message['role']}_token_id"])
            ids.extend(tokenizer.encode(message["content"], add_special_tokens=False))
        return [*ids, settings["assistant_token_id"]]
    if name == "prefix":
        return tokenizer.encode(
            f"[Round 0]\n问：{first}\n答：{answer}\n[Round 1]\n问：{last}\n答："
        )
    if name == "glm4":
        return tokenizer.apply_chat_template(recipes.MESSAGES, add_generation_prompt=True)
    if hasattr(tokenizer, "build_prompt"):
        return tokenizer.encode(tokenizer.build_prompt(last, [(first, answer)]))
    if hasattr(tokenizer, "build_chat_input"):
        return tokenizer.build_chat_input(last, recipes.MESSAGES[:2])["input_ids"][0].tolist()
    if hasattr(model, "build_inputs"):
        return model.build_inputs(tokenizer, last, [(first, answer)])["input_ids"][0].tolist()
    return None


def record(name, folder):
    """Build a recipe's checkpoint, run it with the installed transformers, and return results."""
    recipes.write_files(name, folder)
    (folder / "well_training_kernels.py").write_text("fused_attention = None")
    sys.path.insert(0, str(folder))
    use_fast = recipes.RECIPES[name].tokenizer == "json"
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, use_fast=use_fast)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    model_class = get_class_from_dynamic_module(
        f"modeling_{recipes.RECIPES[name].model}", str(folder)
    )
    model = model_class(config).float().eval()
    shapes = {key: list(parameter.shape) for key, parameter in model.named_parameters()}
    model.load_state_dict(recipes.write_weights(shapes, folder), strict=False)

    prompts = [tokenizer.encode(text) for text in recipes.PROMPTS]
    outputs = []
    for ids in map(torch.tensor, prompts):
        # Each prompt gets a copy of the model, because some models keep state between calls.
        output = copy.deepcopy(model).generate(
            input_ids=ids[None],
            attention_mask=torch.ones_like(ids[None]),
            max_new_tokens=recipes.NEW_TOKENS,
            eos_token_id=-1,
            pad_token_id=0,
        )
        outputs.append(output[0, len(ids) :].tolist())
    last_prompt_logits = model(torch.tensor([prompts[-1]])).logits[0, -1]
    return {
        "transformers": transformers.__version__,
        "shapes": shapes,
        "prompts": prompts,
        "outputs": outputs,
        "chat": chat_ids(name, model, tokenizer),
        "logprob": last_prompt_logits.log_softmax(-1).max().item(),
        "eos": tokenizer.convert_tokens_to_ids(tokenizer.eos_token),
    }


def main():
    path = recipes.HERE / "recorded.json"
    results = recipes.recorded() if path.exists() else {}
    with tempfile.TemporaryDirectory() as root:
        for name, recipe in recipes.RECIPES.items():
            if transformers.__version__.startswith(recipe.era):
                results[name] = record(name, Path(root) / name)
    lines = [f"{json.dumps(name)}: {json.dumps(result)}" for name, result in results.items()]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
