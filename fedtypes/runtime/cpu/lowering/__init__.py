"""From a graph to the loop IR."""
