"""Batches for training: datasets, orders, priorities, loaders and replay."""
