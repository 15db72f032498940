"""Other people's published results, put through the same analysis."""
