"""What runs have measured: reading their folders, and tables and figures of them."""
