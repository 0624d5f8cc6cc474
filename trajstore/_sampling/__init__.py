"""Which (episode, start) pairs to read. Pure NumPy: nothing here touches a file."""
