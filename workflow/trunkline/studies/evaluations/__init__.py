"""What the runs of a sweep or a fine-tune score on the study's evaluations."""
