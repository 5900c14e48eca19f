"""From the loop IR to the interpreter's instructions."""
