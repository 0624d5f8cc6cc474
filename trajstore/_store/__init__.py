"""Episodes: reading them, selecting them, and writing them."""
