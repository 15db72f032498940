# Training on a cluster. `trunkline.launch.tasks` decides what each job does, and what it waits for.


localrules:
    fetch,
    confirm,


rule fetch:
    output:
        touch(LAUNCHES / "{launch}/{identity}.fetched"),
    log:
        "results/logs/{identity}.{launch}.log",
    conda:
        ENVIRONMENT
    params:
        job=str(LAUNCHES / "{launch}/{identity}.json"),
        label=job_label,
    message:
        "{params.label} (log: {log})"
    shell:
        "trunkline run {params.job:q} --log {log:q} &> {log:q}"


rule cluster_job:
    input:
        lambda wildcards: launch.tasks_before(wildcards.identity),
    output:
        LAUNCHES / "{launch}/{identity}.{purpose}.ended",
    log:
        "results/logs/{identity}.{launch}.{purpose}.log",
    conda:
        ENVIRONMENT
    threads: lambda wildcards: launch.task_threads(wildcards.launch, wildcards.identity)
    resources:
        **task_resources(),
    params:
        task=str(LAUNCHES / "{launch}/{identity}.task.json"),
        label=lambda wildcards: launch.task_label(wildcards.launch, wildcards.identity),
    message:
        "{params.label} (log: {log})"
    shell:
        "RAYON_NUM_THREADS={threads} trunkline task {params.task:q} {output:q} "
        "{resources.runtime} --log {log:q} &> {log:q}"


# A failure that no retry can mend is written in the job's receipt, and fails here, only once.
rule confirm:
    input:
        LAUNCHES / "{launch}/{identity}.{purpose}.ended",
    output:
        touch(LAUNCHES / "{launch}/{identity}.{purpose}.confirmed"),
    log:
        LAUNCHES / "{launch}/{identity}.{purpose}.failure",
    retries: 0
    conda:
        ENVIRONMENT
    params:
        task=str(LAUNCHES / "{launch}/{identity}.task.json"),
        label=lambda wildcards: launch.task_label(wildcards.launch, wildcards.identity),
    message:
        "check the end of: {params.label}"
    shell:
        "trunkline confirm {params.task:q} {input:q} &> {log:q}"
