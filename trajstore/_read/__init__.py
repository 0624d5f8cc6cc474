"""Reading a store: the gather, its caches, selections, tables and statistics."""
