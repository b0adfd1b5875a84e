"""`tokenwell quantize` writes a calibrated checkpoint, and reports its error."""

import logging
import signal

from server.commands.loading import check_model_exists
from server.logs import adopt_library_logs
from server.settings import QuantizeSettings
from worker.api import WorkerOptions, format_size

log = logging.getLogger(__name__)

_STOP_SIGNALS = [signal.SIGINT, signal.SIGTERM]
if hasattr(signal, "SIGHUP"):  # Windows has no SIGHUP.
    _STOP_SIGNALS.append(signal.SIGHUP)


def quantize(settings: QuantizeSettings) -> int:
    """Write the checkpoint, and return the process's exit status."""
    for signal_number in _STOP_SIGNALS:
        # An ignored signal stays ignored: that is how nohup lets a process outlive its terminal.
        if signal.getsignal(signal_number) is not signal.SIG_IGN:
            signal.signal(signal_number, _interrupt)
    try:
        check_model_exists(settings)
        log.info("Importing torch and transformers")
        from worker.api import quantize as quantize_api

        adopt_library_logs()
        options = WorkerOptions(**settings.worker_options())
        report = quantize_api.quantize(
            options,
            settings.output,
            settings.calibration_file,
            settings.calibration_tokens,
            settings.bits,
            settings.head_bits,
        )
    except KeyboardInterrupt:
        log.info("Stopped by a signal")
        return 128 + signal.SIGINT
    print(
        f"Wrote {settings.output} ({format_size(report.nbytes)}).\n"
        f"KL from the original, on {report.measured_tokens} tokens that it was not calibrated on: "
        f"{report.kl:.4f}. Plain NF4: {report.plain_kl:.4f}."
    )
    return 0


def _interrupt(*_: object) -> None:
    """Raise KeyboardInterrupt, so that unfinished files are removed.

    Further signals are ignored, or they would interrupt that cleanup. A closing terminal sends
    SIGHUP twice.
    """
    for signal_number in _STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
    raise KeyboardInterrupt
