"""A folder for each kind of study, and over them the study file, its plan and its summary."""
