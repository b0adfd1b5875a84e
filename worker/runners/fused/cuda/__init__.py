"""The back end in torch's operations: for CUDA, and for a CPU without the C kernels."""
