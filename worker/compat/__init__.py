"""Runs a checkpoint's own code, however old, on today's transformers.

The modules here are kinds of breakage, and none names a model. Nothing in transformers is
patched: the checkpoint's code gets its own view of it (imports.py), and its classes get mixins.
A shim acts only where its symptom shows, and records itself in `Shims` when it does.
"""
