"""Carrying out jobs: locks, attempts, ranks, and life inside a cluster job."""
