"""`Dataset`, and how it reads the arguments of its methods."""
