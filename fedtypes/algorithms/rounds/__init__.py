"""What the gradient algorithms share: from a rule for one client to a whole round."""
