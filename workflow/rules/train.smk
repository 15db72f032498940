# Training on this machine. The only declared outputs are receipts: the work goes into the store.


rule prepare:
    output:
        touch(LAUNCHES / "{launch}/{identity}.prepared"),
    log:
        "results/logs/{identity}.{launch}.log",
    # First, so that unusable data stops a study before anything is trained.
    priority: 1
    conda:
        ENVIRONMENT
    threads: job_threads
    params:
        job=str(LAUNCHES / "{launch}/{identity}.json"),
        label=job_label,
    message:
        "{params.label} (log: {log})"
    shell:
        "RAYON_NUM_THREADS={threads} trunkline run {params.job:q} --log {log:q} &> {log:q}"


# A trunk's missing horizons share a process, since starting one can take as long as a short run.
rule train:
    input:
        lambda wildcards: launch.prerequisites(wildcards.identity),
    output:
        touch(LAUNCHES / "{launch}/{identity}.stored"),
    log:
        "results/logs/{identity}.{launch}.log",
    conda:
        ENVIRONMENT
    threads: job_threads
    params:
        jobs=lambda wildcards: launch.chain_files(wildcards.identity),
        label=lambda wildcards: launch.chain_label(wildcards.identity),
    message:
        "train {params.label} (log: {log})"
    shell:
        "trunkline run {params.jobs:q} --log {log:q} &> {log:q}"
