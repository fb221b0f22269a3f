"""Scripts that show a saved failure of `check` without kernelmut, to attach to a bug report.

A worker replays the failure and describes its input. The script is then written with the same helpers as a
generated test, and is kept only if two runs confirm it: it must fail on the candidate as the check did,
and pass with the reference in the candidate's place.
"""
