"""Training on several ranks or workers."""
