"""What follows from a sweep's table of runs: winners, fits and comparisons."""
