"""From a study to recipes, and from recipes to the jobs that the store still needs."""
