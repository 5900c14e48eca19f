"""A round of learning: the templates of its parts, how they compose, and the parts that most share."""
