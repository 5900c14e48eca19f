"""Placed values, and the intrinsics that move and combine them."""
