"""Paired GRPO trials under a memory cap, and searches for what fits."""
