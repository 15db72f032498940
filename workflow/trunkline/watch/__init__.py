"""Seeing all that a user's code learns, so that no stored result rests on what may change unseen.

`watcher` starts the code, and hears of its calls through `kernel`, `tracer` and `hook`. `judge`
answers each call, and leaves notes that `observed` checks before a result is used again.
"""
