"""Models multiply embeddings, branches and logits by constants, and this module measures those."""

from torch import Tensor

from worker.model.spec import UnsupportedError
from worker.model.tracing.fitting import TOLERANCE, fit_linear
from worker.model.tracing.readers.config_values import ConfigValues

# A measured scale within this relative distance of 1, or of a number in the config, becomes that.
SCALE_SNAP_TOLERANCE = 1e-5
_SUM_TOLERANCE = 10 * TOLERANCE


def read_scales(
    config: ConfigValues, total: Tensor, terms: list[Tensor], subject: str
) -> list[float]:
    """Return the scale of each term, or decline the model if `total` is no weighted sum of them.

    `subject` names the total, for the reason.
    """
    fit = fit_linear(total, terms)
    if fit.error > _SUM_TOLERANCE:
        raise UnsupportedError(f"no supported part computes {subject}")
    return [config.snap(scale, 1, tolerance=SCALE_SNAP_TOLERANCE) for scale in fit.coefficients]
