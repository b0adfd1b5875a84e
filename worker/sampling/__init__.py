"""This package samples the next token from a row of logits, on the CPU or on a GPU."""
