"""This package keeps the books of the paged KV cache. The tensors belong to the runners."""
