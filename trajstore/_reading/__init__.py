"""Reading episodes: the gather, the cache, selections, and tables."""
