"""Winners, fits, paired statistics, and the summary that puts them into words."""
