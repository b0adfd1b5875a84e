"""The server gets `quantize` from here. Importing it imports torch, which takes seconds."""

from worker.calibration.cached import calibrated_checkpoint
from worker.calibration.command import quantize

__all__ = ["calibrated_checkpoint", "quantize"]
