"""Model definitions, written once against the ops of `headrace.kernels`."""
