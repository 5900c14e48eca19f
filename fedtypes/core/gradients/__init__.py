"""`grad`, and its rules for datasets and intrinsics. Tensor ops define their own rules."""
