"""Keras models: replayed with native layers, or else run by Keras."""
