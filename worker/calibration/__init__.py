"""`tokenwell quantize` writes an ordinary NF4 checkpoint, calibrated to lose less."""
