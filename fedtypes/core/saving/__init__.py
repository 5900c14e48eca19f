"""Computations in files: data alone, whose types are checked again when it is read."""

from fedtypes.core.saving.files import load, save

__all__ = ["load", "save"]
