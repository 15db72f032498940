"""Controlled studies of language-model training."""
