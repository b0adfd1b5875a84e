"""`tokenwell quantize`."""

import logging
import signal

from server.commands.process import check_names
from server.logs import adopt_library_logs
from server.settings import QuantizeSettings
from worker.api import WorkerOptions, format_size

log = logging.getLogger(__name__)

# Windows has no SIGHUP.
_STOP_SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


def quantize(settings: QuantizeSettings) -> int:
    for number in _STOP_SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup asks us to outlive the terminal
            signal.signal(number, _interrupt)
    try:
        check_names(settings)
        log.info("Importing torch and transformers")
        from worker.api import quantize as command

        adopt_library_logs()
        options = WorkerOptions(**settings.worker_options())
        report = command.quantize(
            options, settings.output, settings.calibration_file, settings.calibration_tokens
        )
    except KeyboardInterrupt:
        log.info("Stopped by a signal")
        return 130
    print(
        f"Wrote {settings.output} ({format_size(report.nbytes)}).\n"
        f"KL from the original, on {report.measured_tokens} tokens that it was not calibrated on: "
        f"{report.kl:.4f}. Plain NF4: {report.plain_kl:.4f}."
    )
    return 0


def _interrupt(*_: object) -> None:
    """Raise once, so that unfinished files are removed. A closing terminal sends SIGHUP twice."""
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt
