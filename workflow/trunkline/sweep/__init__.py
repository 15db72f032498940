"""The one sweep, for any kind of training: lines, grids, searches, budgets and winners.

Read `trainable.py` first. It has what a kind of training must say, and `plan.py` does the rest.
"""
