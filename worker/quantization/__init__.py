"""This package decides, reads and holds the format of each weight matrix.

policy.py decides each parameter's format, and factory.py builds one of the matrices of linear/ in
that format. layouts.py reads the matrices that a checkpoint holds already quantized.
"""
