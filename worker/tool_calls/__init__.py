"""This package infers, parses and enforces a model's tool-call and reasoning format.

There is no parser for each model family. A format is data, which `format.py` defines:

- `infer.py` derives it from the chat template when the model loads.
- `parser.py` uses it to split a streamed reply into reasoning, content and tool calls.
- `grammar.py` turns it into a grammar, for `tool_choice` and for strict tools.
"""
