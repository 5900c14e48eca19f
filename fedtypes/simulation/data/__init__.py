"""Client data: where it comes from, how it is divided among clients, and who takes part in a round."""
