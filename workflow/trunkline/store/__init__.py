"""Finished runs, trunk states, prepared data and locks."""
