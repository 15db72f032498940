localrules:
    figure,
    summary,


rule figure:
    input:
        section_tables,
    output:
        multiext("{folder}/figures/{section}", ".pdf", ".png"),
    log:
        "{folder}/logs/figure-{section}.log",
    shell:
        "{TRUNKLINE} draw {wildcards.section} {wildcards.folder} &> {log:q}"


rule summary:
    input:
        summary_tables,
        manifest=summary_manifest,
    output:
        "{folder}/summary.md",
    log:
        "{folder}/logs/summary.log",
    shell:
        "{TRUNKLINE} summarize {input.manifest:q} {wildcards.folder} &> {log:q}"
