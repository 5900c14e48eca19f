"""Reads events with TensorBoard's own reader."""

import pytest


def read_board(folder):
    """The `(step, value)` pairs of each scalar, and those of each histogram."""
    module = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    board = module.EventAccumulator(str(folder), {module.SCALARS: 0, module.HISTOGRAMS: 0}).Reload()
    tags = board.Tags()
    return (
        {tag: [(e.step, e.value) for e in board.Scalars(tag)] for tag in tags["scalars"]},
        {tag: [(e.step, e.histogram_value) for e in board.Histograms(tag)] for tag in tags["histograms"]},
    )
