"""From one loop of the IR to a vector kernel, as LLVM text."""
