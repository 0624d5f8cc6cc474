"""Pictures and videos of what is in a store. They need the `plot` extra."""
