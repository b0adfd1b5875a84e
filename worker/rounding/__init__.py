"""`tokenwell quantize`: an ordinary NF4 checkpoint, rounded with care."""
