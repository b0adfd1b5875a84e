"""This package serves embedders and rerankers, which vLLM calls pooling models.

They load as any model does, and run their own forward. An input takes one forward and needs no KV
cache, so inputs are simply batched by their length.
"""
