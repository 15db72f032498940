"""Showing a run in TensorBoard and Trackio while it trains."""
