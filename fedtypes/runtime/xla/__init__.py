"""Runs stages through JAX and XLA, on GPUs or any other platform of theirs. Only this package imports JAX."""
