"""Routed experts in the quantized types, on both runners."""

import pytest
import torch

from tests.oracles import reference_logits
from tests.served_logits import served_logits
from tests.support import ids_of, save_tiny, start
from worker.quantization.linear.formats import NativeFormat
from worker.quantization.linear.native import NativeMatrix
from worker.quantization.scales import rounded_to_nf4
from worker.runners.checks import mean_kl

TEXTS = [list(range(10, 60))]
KINDS = {  # transformers stacks them in three ways
    "mixtral": {"num_local_experts": 8},
    "gpt_oss": {"num_local_experts": 8, "num_experts_per_tok": 2, "head_dim": 16},
    "llama4_text": {"num_local_experts": 8, "head_dim": 16, "intermediate_size_mlp": 64},
}


@pytest.mark.parametrize("dtype", ["int8", "int4"])
@pytest.mark.parametrize(
    ("kind", "runner"), [("mixtral", "fused"), *((kind, "generic") for kind in KINDS)]
)
def test_experts_are_quantized(load, tmp_path, monkeypatch, kind, runner, dtype):
    folder, model = save_tiny(tmp_path, kind, **KINDS[kind])
    formats, quantize = [], NativeMatrix._quantize
    monkeypatch.setattr(
        NativeMatrix, "_quantize", lambda m, *a: (formats.append(m.format), quantize(m, *a))
    )
    # Random routers have near ties, which the start-up check cannot tell from a fault.
    worker = load(folder, dtype, runner=runner, startup_checks=False)
    assert formats.count(NativeFormat.NIBBLE if dtype == "int4" else NativeFormat.INT8) >= 2 * 8 * 2
    assert worker.info.weight_bytes < model.num_parameters() * (1.3 if dtype == "int8" else 0.9)
    for name, module in model.named_modules() if dtype == "int4" else ():
        for weight in module.parameters(recurse=False):
            if weight.dim() == 3:
                each = [w.T if kind != "mixtral" else w for w in weight.data]
                for matrix in each:
                    matrix.copy_(rounded_to_nf4(matrix))
            elif isinstance(module, torch.nn.Linear) and weight.dim() == 2 and name != "lm_head":
                weight.data = rounded_to_nf4(weight.data)
    expected, actual = reference_logits(model, TEXTS), served_logits(worker, TEXTS)
    # The median, because rounding sends a token at a near tie to another expert.
    assert torch.tensor(list(map(mean_kl, expected, actual))).median() < 0.015


@pytest.mark.parametrize("runner", ["fused", "generic"])
def test_a_step_reads_only_the_experts_that_it_routes_to(load, tmp_path, runner):
    folder, model = save_tiny(tmp_path, "mixtral", num_local_experts=8)
    used = []
    for layer in model.model.layers:
        layer.mlp.gate.register_forward_hook(lambda *call: used.append(call[2][2][0].tolist()))
    expected = model(torch.tensor([[5]])).logits[0, -1].argmax()
    made, init = [], NativeMatrix.__init__
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            NativeMatrix, "__init__", lambda m, *a: (made.append((m, a[1].clone())), init(m, *a))[1]
        )
        worker = load(folder, runner=runner)
    spoilt = 0
    for layer, chosen in zip(model.model.layers, used, strict=True):
        for expert in set(range(8)) - set(chosen):
            for matrix, values in made:
                if torch.equal(values, layer.mlp.experts.down_proj[expert]):
                    matrix.assign(values * torch.nan)
                    spoilt += 1
    assert spoilt == 12
    assert ids_of(start(worker, [5], 1)) == [expected]
