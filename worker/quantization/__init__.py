"""This package decides, reads and holds the format of each weight matrix."""
