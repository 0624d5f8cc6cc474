"""The files of a store: segments, which hold rows, and the log, which says whose rows they are."""
