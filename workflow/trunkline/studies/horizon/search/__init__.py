"""The policies that choose a sweep's next runs from its results so far."""
