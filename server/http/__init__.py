"""This package holds what every request passes through, whatever its protocol.

Start with `middleware.py`, which checks access, receives the body and creates the `RequestContext`
of `context.py`. A route then uses that context to prepare and submit its work.
"""
