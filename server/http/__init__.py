"""What every request passes, whatever its protocol: access, limits, errors and metrics."""
