# How Snakemake talks to Slurm. Your site's own settings go in site.yaml.
executor: slurm
jobs: 100
local-cores: 2
retries: 3
keep-going: true
rerun-incomplete: true
latency-wait: 60

# sacct hangs where there is no accounting database, and after scancel. squeue needs a MinJobAge
# well over 180 s, and the default is 300.
slurm-status-command: squeue
# After this many failed queries the plugin forgets its jobs and hangs.
slurm-status-attempts: 600
max-status-checks-per-second: 1
# The other way, --wrap, goes through one more shell, which trips over quotes in paths.
slurm-pass-command-as-script: true
