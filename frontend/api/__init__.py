"""The HTTP routes. Each is a thin translation onto `Intake` and `Generation`."""
