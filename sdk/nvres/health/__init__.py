"""GPU telemetry and health checks. Pass, fail and unknown stay distinct."""
