"""The server gets `quantize` from here. Importing it imports torch, which takes seconds."""

from worker.calibration.command import quantize

__all__ = ["quantize"]
