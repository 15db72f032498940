# The one job of `trunkline doctor`. It reaches its node the way that a study's jobs do.

import shlex
import sys

from trunkline.base.errors import exit_on_error
from trunkline.launch import internals, plugin
from trunkline.launch.doctor import Visit

PYTHON = shlex.quote(sys.executable)
visit = Visit.current()

with exit_on_error():
    if internals.is_head(workflow):
        plugin.adapt_head(visit.site(), visit)
    else:
        plugin.adapt_job()
internals.quote_for_the_shell()


rule all:
    input:
        visit.receipt,


rule probe:
    output:
        touch(visit.folder / "{identity}.ended"),
    log:
        visit.folder / "{identity}.log",
    resources:
        **visit.resources(),
    params:
        folder=str(visit.folder),
    shell:
        "exec {PYTHON} -P -m trunkline probe {params.folder:q} &> {log:q}"
