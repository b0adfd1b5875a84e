"""This package runs a checkpoint's custom code (`trust_remote_code`) on today's transformers.

Much of that code was written for transformers 4, and breaks on version 5. A shim is a workaround
for one such break; shims.py lists them all. Each module here handles one kind of break, and none
names a model.

Nothing in transformers is patched. The checkpoint's code gets its own view of the library
(imports.py), and its classes get subclasses and mixins. A shim acts only where its symptom shows,
and records itself in `Shims` when it does.
"""
