"""PyTorch modules and losses: converted through `aten`, or else run by PyTorch."""
