localrules:
    prune,


# The end of a round. Snakemake then asks `settle` again, which plans the next from the store.
checkpoint prune:
    input:
        lambda wildcards: launch.round_receipts(int(wildcards.number)),
    output:
        touch(LAUNCHES / "{launch}/round-{number}"),
    log:
        LAUNCHES / "{launch}/round-{number}.log",
    conda:
        ENVIRONMENT
    message:
        "end of round {wildcards.number}: choose the sweep's next runs"
    shell:
        "date > {log:q}"
