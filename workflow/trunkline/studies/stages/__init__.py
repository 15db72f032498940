"""Stages: more sweeps under names of their own, and each evaluation followed through them."""
