"""`grad`, and its rules for datasets and intrinsics. Those of tensor ops stand with the ops."""
