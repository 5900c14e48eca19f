"""Experiments: from a config to a run's folder, and from folders to tables and figures."""
