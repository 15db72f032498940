"""A study with its records, packed so that it can be redrawn anywhere."""
