"""How values leave a program: to memory, logs, CSV files and TensorBoard."""
