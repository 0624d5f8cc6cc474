"""One reader for named arrays and table columns, however they are laid out.

A file opens as a `Bundle` of columns. `layout` finds the runs of steps in the files, `division`
cuts them into episodes, and `records` gives each episode its columns. `doubts` refuses a result
that the data speaks against.
"""
