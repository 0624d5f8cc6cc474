"""Batches for training: datasets, samplers, loaders and replay, for any array library.

A `loader` asks its `sampler` for the addresses of some `slices`. It hands them to one of the
`datasets`, whose `batch` layout reads them with `Source.gather`.
"""
