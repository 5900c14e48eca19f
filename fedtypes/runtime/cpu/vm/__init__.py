"""The virtual machine. A logical device is a thread with a frame: registers, and scratch memory."""
