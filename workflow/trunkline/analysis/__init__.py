"""From tables of runs to winners, fits and comparisons, with their intervals."""
