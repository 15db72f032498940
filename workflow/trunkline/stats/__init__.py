"""Fits and intervals. Numbers go in and numbers come out."""
