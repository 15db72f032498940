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


# Its warnings reach the terminal, so that they can be heeded before the training is paid for.
rule check:
    input:
        lambda wildcards: launch.prerequisites(wildcards.identity),
    output:
        touch(LAUNCHES / "{launch}/{identity}.checked"),
    log:
        "results/logs/{identity}.{launch}.log",
    priority: 1
    conda:
        ENVIRONMENT
    params:
        job=str(LAUNCHES / "{launch}/{identity}.json"),
        label=job_label,
    message:
        "{params.label} (log: {log})"
    shell:
        "(trunkline run {params.job:q} --log {log:q} &> {log:q}); sed -n /^warning/p {log:q} >&2"


# A trunk's missing runs share a process, since starting one can take as long as a short run.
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
        jobs=lambda wildcards: launch.job_files(wildcards.identity),
        label=lambda wildcards: launch.runs_label(wildcards.identity),
    message:
        "train {params.label} (log: {log})"
    shell:
        "trunkline run {params.jobs:q} --log {log:q} &> {log:q}"


use rule train as score with:
    output:
        touch(LAUNCHES / "{launch}/{identity}.scored"),
    log:
        "results/logs/{identity}.{launch}.score.log",
    message:
        "score {params.label} (log: {log})"
