localrules:
    figure,
    summary,


rule figure:
    input:
        section_tables,
    output:
        multiext("{folder}/figures/{figure}", ".pdf", ".png"),
    log:
        "{folder}/logs/figure-{figure}.log",
    shell:
        "{TRUNKLINE} draw {wildcards.figure} {wildcards.folder} &> {log:q}"


rule summary:
    input:
        summary_tables,
        manifest=summary_manifest,
    output:
        summary="{folder}/summary.md",
        reproduction="{folder}/tables/reproduction.csv",
    log:
        "{folder}/logs/summary.log",
    shell:
        "{TRUNKLINE} summarize {input.manifest:q} {wildcards.folder} &> {log:q}"
