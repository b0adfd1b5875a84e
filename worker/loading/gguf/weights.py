"""This module gives each parameter of a transformers model its tensor from a GGUF file.

It undoes what llama.cpp's converter did to the weights, so that the model's own code, and any LoRA
adapter that was trained on the original, see them as they were.
"""

import logging
import re
from dataclasses import replace

import gguf
import torch
from gguf import GGMLQuantizationType
from torch import Tensor

from worker.errors import LoadError
from worker.loading.gguf.blocks import HIGH_BITS, KEPT_TYPES, read_blocks
from worker.loading.gguf.config import find_architecture, read_scheme
from worker.loading.gguf.files import GgufModel
from worker.loading.gguf.header import TensorInfo
from worker.loading.gguf.hyperparameters import Hyperparameters
from worker.loading.gguf.ollama import TOWER_PREFIXES
from worker.loading.gguf.rows import FLOAT_DTYPES, TensorRows, can_dequantize
from worker.loading.introspection import CausalModel, expert_stacks, is_linear, tied_weights
from worker.loading.weights import Weights
from worker.options import format_size
from worker.quantization.linear.codes import Codes
from worker.quantization.linear.formats import STRIP
from worker.quantization.saved import SavedMatrix, SavedStack, SavedTensor

log = logging.getLogger(__name__)

_LAYER_PARAMETER = re.compile(r"model\.layers\.(?P<layer>\d+)\.(?P<name>.*)")
# These parameters have no entry in the `gguf` package's table of names, or have a wrong one. Each
# has a list of ways in which a file may hold it, and a way may join the rows of several tensors.
_SOURCES_BY_ENDING = {
    "experts.gate_up_proj": ["ffn_gate_up_exps.weight", "ffn_gate_exps.weight ffn_up_exps.weight"],
    "experts.gate_up_proj_bias": ["ffn_gate_exps.bias ffn_up_exps.bias"],
    "experts.down_proj": ["ffn_down_exps.weight"],
    "experts.down_proj_bias": ["ffn_down_exps.bias"],
    "block_sparse_moe.router.weight": ["ffn_gate_inp.weight"],
    "e_score_correction_bias": ["exp_probs_b.bias"],
    "router.scale": ["ffn_gate_inp.scale"],
    "router.per_expert_scale": ["ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"],
    "shared_mlp.input_linear.weight": [
        "ffn_gate_shexp.weight ffn_up_shexp.weight",
        "ffn_gate.weight ffn_up.weight",
    ],
    "shared_mlp.output_linear.weight": ["ffn_down_shexp.weight", "ffn_down.weight"],
    "dt_bias": ["ssm_dt.bias"],
    "sinks": ["attn_sinks.weight"],
    "layer_scalar": ["layer_output_scale.weight"],
}
# A file may have these parameters as the first or the last rows of a larger tensor.
_FIRST_ROWS_OF = {
    "in_proj_qkv.weight": "attn_qkv_gate.weight",
    "in_proj_b.weight": "ssm_beta_alpha.weight",
}
_LAST_ROWS_OF = {
    "in_proj_z.weight": "attn_qkv_gate.weight",
    "in_proj_a.weight": "ssm_beta_alpha.weight",
}
_QKV_PART = re.compile(r"self_attn\.(?P<part>[qkv])_proj\.(?P<kind>weight|bias)")
_ROPE_TENSOR = re.compile(r"rope_(freqs|factors_\w+)\.weight")  # The config has taken these.
_KV_TENSOR = re.compile(r"attn_(k|v|k_norm)\.weight")


def read_gguf_weights(model: GgufModel, skeleton: CausalModel) -> Weights:
    """Return the model's weights by their names. Quantized matrices are not read yet."""
    reader = _WeightReader(model, skeleton)
    weights = {}
    for name, parameter in skeleton.state_dict().items():
        if name not in tied_weights(skeleton):
            weights[name] = reader.read(name, parameter)
    reader.finish()
    return weights


class _WeightReader:
    """This reads parameters one by one, and keeps track of the tensors that remain."""

    def __init__(self, model: GgufModel, skeleton: CausalModel) -> None:
        self._model = model
        self._skeleton = skeleton
        self._config = skeleton.config
        self._architecture = find_architecture(model)
        self._is_quantized = read_scheme(model) is not None
        self._unread = set(model.tensors)
        self._stored_bytes = 0
        self._held_bytes = 0
        self._types_in_int8: set[str] = set()
        numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(
            numbers[model.architecture], self._config.num_hidden_layers
        )

    def read(self, name: str, parameter: Tensor) -> Tensor:
        """Return the weight for a parameter of the skeleton."""
        sources = self._find_sources(name)
        self._unread -= {source.name for source in sources}
        module_name, _, key = name.rpartition(".")
        module = self._skeleton.get_submodule(module_name)
        try:
            if key in expert_stacks(module):
                return self._read_experts(sources, parameter, expert_stacks(module)[key])
            if "experts." in name and key.endswith("_bias"):
                biases = [self._joined(sources, i).floats() for i in range(len(parameter))]
                return torch.stack(biases).reshape(parameter.shape)
            rows = _part_of_merged(name, self._joined(sources), len(parameter))
            rows = self._in_model_order(name, rows)
            if key == "weight" and (is_linear(module) or isinstance(module, torch.nn.Embedding)):
                return self._matrix(rows, self._input_order(name), transposed=False)
            return self._restore_values(name, rows.floats()).reshape(parameter.shape)
        except (ValueError, IndexError, RuntimeError) as error:
            shapes = " and ".join(f"{source.name} {list(source.shape)}" for source in sources)
            raise LoadError(
                f"{self._model.path} has {shapes}, where its metadata implies "
                f"{list(parameter.shape)}."
            ) from error

    def finish(self) -> None:
        """Refuse a file with a tensor that the model does not use, and log any that grew."""
        unknown = sorted(name for name in self._unread if not self._may_be_unused(name))
        if unknown:
            raise LoadError(
                f"{self._model.path} has the tensor {unknown[0]!r}, which Tokenwell does not "
                "implement. Ignoring it could give wrong tokens. Serve the original checkpoint."
            )
        if self._types_in_int8:
            log.warning(
                "The matrices in %s are served in int8, so they take %s in place of %s",
                ", ".join(sorted(self._types_in_int8)),
                format_size(self._held_bytes),
                format_size(self._stored_bytes),
            )

    def _may_be_unused(self, name: str) -> bool:
        match = re.fullmatch(r"blk\.(\d+)\.(.*)", name)
        if match is None:
            return name.startswith(TOWER_PREFIXES) or _ROPE_TENSOR.fullmatch(name) is not None
        layers_after = self._config.num_hidden_layers - 1 - int(match[1])
        if layers_after < 0:  # Only the layers for multi-token prediction may lie there.
            return int(match[1]) < int(Hyperparameters(self._model)["block_count"])
        shares_kv = layers_after < getattr(self._config, "num_kv_shared_layers", 0)
        return shares_kv and _KV_TENSOR.fullmatch(match[2]) is not None

    def _find_sources(self, name: str) -> list[TensorInfo]:
        """Return the tensors whose rows make up a parameter."""
        ways = _special_sources(name)
        if usual_name := self._names.get_name(name, try_suffixes=(".weight", ".bias")):
            ways.append([usual_name])
        ways += _merged_sources(name)

        tensors = self._model.tensors
        for way in ways:
            if all(part in tensors for part in way):
                return [self._require_known_type(tensors[part]) for part in way]
        wanted = " and ".join(ways[0]) if ways else name
        raise LoadError(f"{self._model.path} lacks the tensor {wanted}.")

    def _require_known_type(self, tensor: TensorInfo) -> TensorInfo:
        if tensor.type not in KEPT_TYPES and not can_dequantize(tensor.type):
            raise LoadError(
                f"{self._model.path} has {tensor.name} in {tensor.type.name}, which the gguf "
                "package cannot dequantize. Take another quantization, such as Q4_K_M."
            )
        return tensor

    def _joined(self, sources: list[TensorInfo], expert: int | None = None) -> TensorRows:
        parts = [TensorRows.of(source, expert) for source in sources]
        if len(parts) == 1:
            return parts[0]
        gate, up = parts
        rows = gate.concatenate(up)
        self._note_if_rounded(rows, {gate.type, up.type})
        if self._architecture.splits_interleaved_gate:
            return rows.select(torch.arange(rows.shape[0]).view(2, -1).T.flatten())
        return rows

    def _read_experts(
        self, sources: list[TensorInfo], parameter: Tensor, transposed: bool
    ) -> Tensor:
        if any(source.shape[:-2] != parameter.shape[:1] for source in sources):
            raise ValueError("the number of experts differs")
        experts = []
        for index in range(len(parameter)):
            experts.append(self._matrix(self._joined(sources, index), None, transposed))
        saved = [expert for expert in experts if isinstance(expert, SavedTensor)]
        return SavedStack([*saved]) if saved else torch.stack(experts)

    def _matrix(self, rows: TensorRows, input_order: Tensor | None, transposed: bool) -> Tensor:
        """Return a matrix in floats, or else a tensor that stands for its codes.

        `input_order` names the input that each column of the file multiplies.
        """
        is_float = rows.type in FLOAT_DTYPES
        stays_float = rows.type == GGMLQuantizationType.F32 or not self._is_quantized
        if is_float and (stays_float or rows.shape[1] % STRIP != 0):
            values = rows.floats()
            if input_order is not None:
                values = values[:, input_order.argsort()]
            return values.T if transposed else values
        if rows.type not in KEPT_TYPES:
            stored_type = rows.type
            rows = rows.in_int8()
            self._note_if_rounded(rows, {stored_type})

        def read_codes() -> Codes:
            codes = read_blocks(torch.from_numpy(rows.read()), rows.type)
            return codes if input_order is None else replace(codes, input_order=input_order)

        if input_order is not None and len(input_order) != rows.shape[1]:
            raise ValueError("the number of inputs differs")
        high_bits = HIGH_BITS.get(rows.type, 0)
        matrix = SavedMatrix(rows.name, rows.shape, read_codes, rows.nbytes, high_bits)
        return SavedTensor(matrix, torch.float32, transposed)

    def _note_if_rounded(self, rows: TensorRows, stored_types: set[GGMLQuantizationType]) -> None:
        if stored_types != {rows.type}:
            self._types_in_int8.update(stored_type.name for stored_type in stored_types)
            self._stored_bytes += rows.stored_bytes
            self._held_bytes += rows.nbytes

    def _in_model_order(self, name: str, rows: TensorRows) -> TensorRows:
        """Return the rows that a parameter has, in the order in which the model has them."""
        order = None
        if match := _QKV_PART.search(name):
            order = self._attention_row_order(match["part"], rows)
        elif ".linear_attn." in name and not name.endswith(("out_proj.weight", ".norm.weight")):
            order = self._value_head_order(name, rows.shape[0])
        if order is None:
            return rows
        if int(order.max()) >= rows.shape[0]:
            raise ValueError("the number of rows differs")
        return rows.select(order)

    def _attention_row_order(self, part: str, rows: TensorRows) -> Tensor | None:
        is_fused = ".attn_qkv." in rows.name
        is_paired = self._architecture.pairs_rotary_halves and part != "v"
        if not is_fused and not is_paired:
            return None
        config = self._config
        order = torch.arange(rows.shape[0])
        if is_fused:
            heads = [config.num_attention_heads, *[config.num_key_value_heads] * 2]
            order = order.split([count * config.head_dim for count in heads])["qkv".index(part)]
        if is_paired:
            order = order.view(-1, config.head_dim // 2, 2).transpose(1, 2).flatten()
        return order

    def _value_head_order(self, name: str, size: int) -> Tensor:
        """Return where the file has each entry of a vector over the delta rule's value heads.

        The model has the value heads of one key head together. The file has the first value head
        of every key head, then the second, and so on.
        """
        config = self._config
        num_before = 0
        if ".in_proj_qkv." in name or ".conv1d." in name:  # Queries and keys come first.
            num_before = 2 * config.linear_num_key_heads * config.linear_key_head_dim
        values_per_key = config.linear_num_value_heads // config.linear_num_key_heads
        values = torch.arange(num_before, size).view(
            values_per_key, config.linear_num_key_heads, -1
        )
        return torch.cat([torch.arange(num_before), values.transpose(0, 1).flatten()])

    def _input_order(self, name: str) -> Tensor | None:
        """Return the order of a matrix's columns, if the converter changed it."""
        if not name.endswith("linear_attn.out_proj.weight"):
            return None
        config = self._config
        if config.linear_num_value_heads == config.linear_num_key_heads:
            return None
        size = config.linear_num_value_heads * config.linear_value_head_dim
        return self._value_head_order(name, size).argsort()

    def _restore_values(self, name: str, values: Tensor) -> Tensor:
        if name.endswith(".A_log"):
            return torch.log(-values)
        is_plain_norm = name.endswith("norm.weight") and ".linear_attn." not in name
        if is_plain_norm and self._architecture.adds_one_to_norms:
            return values - 1
        return values


def _special_sources(name: str) -> list[list[str]]:
    """Return the ways to hold a parameter that the `gguf` package's table does not know."""
    match = _LAYER_PARAMETER.fullmatch(name)
    ways = []
    for ending, sources in _SOURCES_BY_ENDING.items():
        if match and name.endswith(f".{ending}"):
            for way in sources:
                ways.append([f"blk.{match['layer']}.{part}" for part in way.split()])
    return ways


def _merged_sources(name: str) -> list[list[str]]:
    """Return the larger tensor of which a parameter may be a part, if there is one."""
    match = _LAYER_PARAMETER.fullmatch(name)
    if match is None:
        return []
    if qkv_part := _QKV_PART.fullmatch(match["name"]):
        return [[f"blk.{match['layer']}.attn_qkv.{qkv_part['kind']}"]]
    for ending, merged in (_FIRST_ROWS_OF | _LAST_ROWS_OF).items():
        if name.endswith(ending):
            return [[f"blk.{match['layer']}.{merged}"]]
    return []


def _part_of_merged(name: str, rows: TensorRows, count: int) -> TensorRows:
    """Return a parameter's `count` rows, if the file has merged them with another parameter's."""
    ending = ".".join(name.split(".")[-2:])
    indices = torch.arange(rows.shape[0])
    if ending in _FIRST_ROWS_OF and rows.name.endswith(_FIRST_ROWS_OF[ending]):
        return rows.select(indices[:count])
    if ending in _LAST_ROWS_OF and rows.name.endswith(_LAST_ROWS_OF[ending]):
        return rows.select(indices[-count:])
    return rows
