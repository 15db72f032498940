"""The vocabulary that all layers share: settings, recipes, their identities, and jobs."""
