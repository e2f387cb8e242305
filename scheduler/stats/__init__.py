"""Keeps the totals that outlive a scheduler, and writes the periodic log line."""
