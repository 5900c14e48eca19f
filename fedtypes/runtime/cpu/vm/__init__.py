"""Runs programs. A logical device is a thread with a frame: registers, and scratch memory of its own."""
