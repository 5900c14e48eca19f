"""The shapes of a learning process and of its parts, and how the parts compose."""
