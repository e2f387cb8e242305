"""The frontend's part of `headrace check`, which runs as a short-lived process."""
