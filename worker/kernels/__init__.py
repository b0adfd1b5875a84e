"""This package holds the CPU kernels: a C library in csrc/, and its ctypes bindings."""
