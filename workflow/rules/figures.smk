localrules:
    figure,
    summary,
    published_summary,
    page,


rule figure:
    input:
        figure_tables,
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
        "trunkline draw {wildcards.figure} {wildcards.folder} &> {log:q}"


rule summary:
    input:
        lambda wildcards: outputs.all_tables(launch.plan.summarized),
        manifest=current_path(outputs.SUMMARY),
    output:
        "results/summary.md",
        report("results/tables/reproduction.csv", category="Tables"),
        report(str(outputs.PROVENANCE), category="Tables"),
    log:
        "results/logs/summary.log",
    conda:
        ENVIRONMENT
    params:
        folder=lambda wildcards, output: str(Path(output[0]).parent),
    shell:
        "trunkline summarize {input.manifest:q} {params.folder} &> {log:q}"


use rule summary as published_summary with:
    input:
        outputs.all_tables([PUBLISHED]),
        manifest=current_path(PUBLISHED.name),
    output:
        "results/published/summary.md",
        "results/published/tables/reproduction.csv",
    log:
        "results/published/logs/summary.log",


rule page:
    input:
        summary="results/summary.md",
        figures=study_figures,
    output:
        report("results/summary.html", caption="../report/summary.rst", category="Summary"),
    log:
        "results/logs/page.log",
    conda:
        ENVIRONMENT
    shell:
        "trunkline page results {input.figures:q} &> {log:q}"
