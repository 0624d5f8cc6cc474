"""Imports and exports other libraries' formats. Each importer lies beside its exporter.

An import passes through these files:

    detect.py         chooses the `Reader` (reader.py) for a path.
    import_source.py  applies the user's options to the reader's episodes.
    convention.py     gives their columns the store's names and layout.
    survey.py         looks at the episodes and makes the `ImportPlan` (import_plan.py).

`_write/jobs.py` then writes the episodes, or stream.py yields them. Exports share export.py.
"""
