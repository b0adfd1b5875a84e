"""A backend holds the KV cache and computes the layers for the fused runner."""
