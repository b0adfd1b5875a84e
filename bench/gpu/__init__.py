"""`python -m bench.gpu` is the one command for a borrowed GPU. docs/gpu.md describes its stages."""
