"""Records the ids that old transformers gives. Run it once in an environment for each era:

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
    """What each family's own chat() would send."""
    first, answer, last = (message["content"] for message in recipes.MESSAGES)
    if name == "alibi":
        parts = [tokenizer.encode(text, add_special_tokens=False) for text in (first, answer, last)]
        return [195, *parts[0], 196, *parts[1], 195, *parts[2], 196]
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
    recipes.write_files(name, folder)
    (folder / "well_training_kernels.py").write_text("fused_attention = None")
    sys.path.insert(0, str(folder))
    slow = recipes.RECIPES[name].tokenizer != "json"
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, use_fast=not slow)
    config = AutoConfig.from_pretrained(folder, trust_remote_code=True)
    cls = get_class_from_dynamic_module(f"modeling_{recipes.RECIPES[name].model}", str(folder))
    model = cls(config).float().eval()
    shapes = {key: list(parameter.shape) for key, parameter in model.named_parameters()}
    model.load_state_dict(recipes.write_weights(shapes, folder), strict=False)

    prompts, outputs = [tokenizer.encode(text) for text in recipes.PROMPTS], []
    for ids in map(torch.tensor, prompts):
        output = copy.deepcopy(model).generate(  # a copy, because some keep state
            input_ids=ids[None],
            attention_mask=torch.ones_like(ids[None]),
            max_new_tokens=recipes.NEW_TOKENS,
            eos_token_id=-1,
            pad_token_id=0,
        )
        outputs.append(output[0, len(ids) :].tolist())
    return {
        "transformers": transformers.__version__,
        "shapes": shapes,
        "prompts": prompts,
        "outputs": outputs,
        "chat": chat_ids(name, model, tokenizer),
        "logprob": model(ids[None]).logits[0, -1].log_softmax(-1).max().item(),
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
