"""Other tools' training logs, as runs with their curves."""
