"""Taint analysis finds what a model's code depends on, by following its tensors."""
