"""The CPU back end. `pipeline` lists the steps from a graph to a program that `vm` runs."""
