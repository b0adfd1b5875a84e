"""This package holds the `tokenwell` command and its HTTP server. It has no public Python API.

A request passes through `http/middleware.py` to a route in `protocols/`, which submits it to the
worker through `http/context.py`. The server imports the worker only through `worker.api`.
"""

VERSION = "0.1.0"
