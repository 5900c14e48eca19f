"""Makes a dataset's pipeline part of the loop that reduces it, so that no step returns to Python."""
