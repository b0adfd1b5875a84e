"""This package holds the routes, with one module or package for each protocol.

A protocol turns its request body into a `GenerationRequest`, and the generated tokens into its own
reply. For the second half it implements the `ReplyEncoder` of `reply.py`.
"""
