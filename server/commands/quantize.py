"""`tokenwell quantize`."""

import signal

from server.logs import adopt_library_logs
from server.settings import QuantizeSettings
from worker.options import WorkerOptions, format_size


def quantize(settings: QuantizeSettings) -> int:
    # As exceptions, so that what has been written is removed.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        from worker.rounding import command

        adopt_library_logs()
        options = WorkerOptions(**settings.worker_options())
        report = command.quantize(
            options, settings.output, settings.calibration_file, settings.calibration_tokens
        )
    except KeyboardInterrupt:
        return 130
    print(
        f"Wrote {settings.output} ({format_size(report.nbytes)}).\n"
        f"KL from the original, on {report.measured_tokens} tokens that it was not calibrated on: "
        f"{report.kl:.4f}. Plain NF4: {report.plain_kl:.4f}."
    )
    return 0
