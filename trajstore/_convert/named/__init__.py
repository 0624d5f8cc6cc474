"""Imports plain arrays and tables, and works out where their episodes end.

The formats are `.npz`, `.npy`, HDF5, `.pt`, CSV, JSON Lines, Parquet, Arrow and DataFrames. They
have only named columns, and no standard way to mark an episode. This package cuts where the data
states an end, or where the user says. Otherwise it refuses, and suggests keywords. It never cuts
on a guess.

Terms:

    bundle   The columns of one file or group, which are read on demand.
    run      Consecutive rows that hold one or more episodes: a file, a group, or a lane.
    lane     One index along the episode or environment axis of `[N, T, ...]` or `[T, N, ...]`.
    cuts     The episode boundaries within one run.
    piece    The rows between two cuts. An episode is one piece, unless it goes on in a later run.
    role     What a column means, such as "action" or "terminated", whatever the source calls it.
    reading  One possible interpretation of a source, with the keywords that select it.

Start at named_reader.py, which is the `Reader`. It calls division.py, which takes steps 1 to 5:

1. Open the files.
    bundle.py        `Bundle`, and its column `LazyRows`.
    file_kinds.py    Opens any file, with tables.py, json_rows.py and hdf5_files.py.
    camera_files.py  Adds the pictures and videos beside a file as columns.
2. Split the files into runs.
    runs.py          Lists the runs, with groups.py for `traj_3/` and axes.py for lanes.
3. Cut each run into episodes.
    spellings.py     The names by which each role is known.
    evidence.py      Reads a run's end flags, episode ids and step counters.
    ordering.py      Separates the interleaved rows of parallel environments.
    cuts.py          Decides the boundaries.
4. Clean up, across all runs.
    spare_rows.py    Drops padding, autoreset rows and rows without an action.
    flags.py         Decides whether `terminals` means `terminated` or `done`.
    shares.py        Tells columns of steps from attributes, and checks that all runs agree.
5. Refuse, if any step raised `Unclear`.
    hints.py         Heuristics that raise a doubt or suggest a reading.
    readings.py      Tries each reading, and lists those that work in the error.
"""
