"""The training loop: choosing cohorts, running rounds, releasing metrics and saving checkpoints."""
