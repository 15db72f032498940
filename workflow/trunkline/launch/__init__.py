"""Running a plan through Snakemake, on this machine or on Slurm."""
