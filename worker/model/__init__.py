"""This package describes a model as data, and finds that description by tracing its code."""
