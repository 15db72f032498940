# Your cluster. An empty value leaves the choice to Slurm. docs/clusters.md has a few more keys.
account:
partition:
qos:
constraint:
gpu_partition: # for GPU jobs, if they go to another one
gpu_type: # such as a100-80gb
gpu_flag: gpus # or gres, if your site wants --gres=gpu:N
gpus_per_node: 4 # a run with more ranks spreads over several nodes
max_minutes: # the longest job; empty asks Slurm for its limit
runs_per_job: 1 # more, if your site prefers fewer and longer jobs
