"""Scoring a model on an evaluation's items. Nothing here trains."""
