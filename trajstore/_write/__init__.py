"""Changing a store: transactions, the step writer, edits, upkeep and jobs."""
