"""The native backend runs a decoder spec in the C kernels, on the CPU."""
