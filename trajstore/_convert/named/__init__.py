"""One reader for named arrays and table columns, however they are laid out.

A file opens as a `Bundle` of columns. `runs` finds the runs of steps in the files, `evidence` tells
what a run's columns state, `cuts` divides it into episodes, and `division` does so for the whole
source. Where evidence lacks or conflicts they raise `Unclear`, and `readings` words the refusal.
`hints` holds the guesses, which may raise such a question but never answer it.
"""
