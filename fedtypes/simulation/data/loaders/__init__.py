"""Loaders of published data sets, and of images in folders."""
