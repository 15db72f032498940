localrules:
    figure,
    summary,
    published_summary,
    page,


rule figure:
    input:
        figure_tables,
        figure_look,
    output:
        pdf="{folder}/figures/{figure}.pdf",
        png=report(
            "{folder}/figures/{figure}.png",
            caption="../report/figure.rst",
            category=lambda wildcards: category("Figures", wildcards.folder),
        ),
    log:
        "{folder}/logs/figure-{figure}.log",
    conda:
        ENVIRONMENT
    params:
        caption=lambda wildcards: FIGURES[wildcards.figure].caption,
    shell:
        "trunkline draw {wildcards.figure} {wildcards.folder:q} &> {log:q}"


rule summary:
    input:
        lambda wildcards: outputs.all_tables(launch.plan.summarized),
        manifest=outputs.manifest(SUMMARY),
    output:
        f"{RESULTS}/summary.md",
        report(f"{RESULTS}/tables/reproduction.csv", category="Tables"),
        report(str(outputs.provenance), category="Tables"),
    log:
        f"{RESULTS}/logs/summary.log",
    conda:
        ENVIRONMENT
    params:
        folder=lambda wildcards, output: str(Path(output[0]).parent),
    shell:
        "trunkline summarize {input.manifest:q} {params.folder:q} &> {log:q}"


use rule summary as published_summary with:
    input:
        outputs.all_tables([PUBLISHED]),
        manifest=outputs.manifest(PUBLISHED.name),
    output:
        f"{RESULTS}/published/summary.md",
        f"{RESULTS}/published/tables/reproduction.csv",
    log:
        f"{RESULTS}/published/logs/summary.log",


rule page:
    input:
        summary=f"{RESULTS}/summary.md",
        figures=study_figures,
    output:
        report(f"{RESULTS}/summary.html", caption="../report/summary.rst", category="Summary"),
    log:
        f"{RESULTS}/logs/page.log",
    conda:
        ENVIRONMENT
    params:
        folder=lambda wildcards, output: str(Path(output[0]).parent),
    shell:
        "trunkline page {params.folder:q} {input.figures:q} &> {log:q}"
