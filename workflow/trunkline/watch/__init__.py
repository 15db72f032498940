"""Seeing all that a user's code learns, so that no stored result rests on what may change unseen.

`watcher` starts the code, and hears of its calls through `kernel`, `tracer` and `hook`. `judge`
answers each call. `looks` leaves notes of some, which `observed` checks before a result is used
again. A trainer runs in a `mirror` of the project.
"""
