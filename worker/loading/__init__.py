"""This package turns a hub id or a folder into a model and a tokenizer in memory.

checkpoint.py finds the files, and classes.py finds the config and model classes. model.py then
plans the memory with plan.py, maps the tensors with weights.py, and has weight_loader.py convert
them to their formats.
"""
