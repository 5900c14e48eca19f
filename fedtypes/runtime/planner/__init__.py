"""Cuts a federated graph into stages, each of which is a local graph."""
