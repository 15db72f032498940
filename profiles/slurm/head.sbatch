#!/usr/bin/env bash
# Snakemake's head process as a job, for sites that forbid long processes on login nodes:
#   sbatch profiles/slurm/head.sbatch [targets and flags for snakemake]
# Submit it from the project's folder, with the environment active. Flags for sbatch, such as
# --account or --time, go before the script's name.
#SBATCH --job-name=trunkline-head
#SBATCH --output=trunkline-head-%j.log
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=1-0
#SBATCH --time-min=10
#SBATCH --no-requeue
set -euo pipefail

# A job inherits these, and would take the head's memory and CPUs for its own.
for name in "${!SLURM_@}"; do
  [ "$name" = SLURM_CONF ] || unset "$name"
done
exec snakemake "$@" --profile "${SNAKEMAKE_PROFILE:-profiles/slurm}"
