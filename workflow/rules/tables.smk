localrules:
    adopt_manifest,


# Every file of a part descends from its manifest, so a new manifest remakes them all.
rule adopt_manifest:
    input:
        last_stage,
        proposed=proposed_manifest,
    output:
        outputs.manifest("{part}"),
    log:
        RESULTS / "logs/manifest-{part}.log",
    conda:
        ENVIRONMENT
    shell:
        "cp {input.proposed:q} {output:q} &> {log:q}"


for kind in outputs.kinds.values():

    rule:
        name:
            kind.tables.rule
        input:
            receipts(kind),
            manifest=outputs.manifest(kind.name),
        output:
            reported(kind, kind.tables),
        log:
            outputs.folder(kind) / f"logs/tables-{kind.name}.log",
        # So that a log that cannot be read stops a study before anything is trained.
        priority: 0 if kind.reads_runs else 2
        localrule: True
        conda:
            ENVIRONMENT
        params:
            folder=lambda wildcards, output: str(Path(output[0]).parents[1]),
        shell:
            "trunkline tabulate {input.manifest:q} {params.folder:q} &> {log:q}"

    if kind.analysis:

        rule:
            name:
                kind.analysis.rule
            input:
                outputs.tables(kind, kind.analysis.reads),
            output:
                reported(kind, kind.analysis),
            log:
                outputs.folder(kind) / f"logs/fit-{kind.name}.log",
            localrule: True
            conda:
                ENVIRONMENT
            params:
                folder=lambda wildcards, output: str(Path(output[0]).parents[1]),
                kind=kind.name,
            shell:
                "trunkline analyse {params.folder:q} {params.kind} &> {log:q}"

    if kind.latex:

        rule:
            name:
                kind.latex.rule
            input:
                outputs.tables(kind, kind.latex.reads),
                [] if kind.stands_alone else outputs.manifest(LOOK),
            output:
                reported(kind, kind.latex),
            log:
                outputs.folder(kind) / f"logs/latex-{kind.name}.log",
            localrule: True
            conda:
                ENVIRONMENT
            params:
                folder=lambda wildcards, output: str(Path(output[0]).parents[1]),
                kind=kind.name,
            shell:
                "trunkline typeset {params.folder:q} {params.kind} &> {log:q}"
