"""Choosing the runs of a sweep that fit into a budget."""
