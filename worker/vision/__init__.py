"""This package turns images into the embeddings that the fused runner's decoder takes.

transformers' own processor and vision tower do the work, so nothing here knows a model's family.
"""
