"""Models, losses, the loop, and the three kinds of training that use it."""
