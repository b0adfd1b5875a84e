"""`tokenwell quantize` writes a checkpoint in NF4, or in mixed precision, calibrated with GPTQ.

`command.py` has the steps in order, and `gptq.py` has the mathematics.
"""
