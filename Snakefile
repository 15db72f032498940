# study.yaml -> recipes -> jobs -> store -> tables -> statistics -> figures


include: "workflow/rules/common.smk"


report: "workflow/report/workflow.rst"


rule all:
    input:
        launch.targets(),


rule published:
    input:
        outputs.of_part(PUBLISHED.name),


include: "workflow/rules/train.smk"
include: "workflow/rules/cluster.smk"
include: "workflow/rules/prune.smk"
include: "workflow/rules/tables.smk"
include: "workflow/rules/figures.smk"


onstart:
    with exit_on_error():
        launch.begin(internals.files_to_write(workflow))


onsuccess:
    for line in (*launch.advice(), *launch.end()):
        logger.info(line)


onerror:
    for line in launch.end():
        logger.info(line)
