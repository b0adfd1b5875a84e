"""These Triton kernels replace parts of the torch backend on CUDA."""
