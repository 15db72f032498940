"""The store and the published results, as tidy tables."""
