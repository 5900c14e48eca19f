"""From a local graph to a program: simplify it, lower it to statements, fuse those, and assemble them."""
