"""CPU kernels: packed weights, and the C library that multiplies by them."""
