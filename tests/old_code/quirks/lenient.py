"""Asks that no missing weight be reported."""

from .modeling_llamalike import LlamalikeForCausalLM


class Model(LlamalikeForCausalLM):
    _keys_to_ignore_on_load_missing = [""]  # noqa: RUF012
