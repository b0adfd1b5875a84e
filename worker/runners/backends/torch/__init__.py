"""The torch backend serves CUDA, MPS, and a CPU that lacks the C kernels."""
