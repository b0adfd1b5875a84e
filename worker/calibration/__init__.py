"""`tokenwell quantize` writes an ordinary bitsandbytes NF4 checkpoint, calibrated with GPTQ.

`command.py` has the steps in order, and `gptq.py` has the mathematics.
"""
