"""The loop IR: statements over strided views of buffers."""
