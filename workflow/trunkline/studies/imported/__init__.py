"""Runs that were trained elsewhere, read from their logs."""
