"""Training in virtual time: a discrete-event simulation of slow and unreliable clients, with no sleeping."""
