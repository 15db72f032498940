# Snakemake loads this beside any other profile, and this one wins. So it names no resources, and
# sets the cores only when it stands alone.
__use_yte__: true
__definitions__:
  - import os, sys
rerun-triggers: [mtime, params]
scheduler: greedy
show-failed-logs: true
quiet: [host, reason]
?if not (os.environ.get("SNAKEMAKE_PROFILE") or any(word.startswith("--profile") for word in sys.argv)):
  cores: all
