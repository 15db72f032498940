"""The study file, recipes and their identities."""
