"""Algorithms whose server does not wait for a whole cohort."""
