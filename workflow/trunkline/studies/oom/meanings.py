"""What the columns of an oom study's tables mean."""

from trunkline.report.meanings import Meanings, audit_of, some

CONFIGURATION = {"source_config_id": "The configuration, by its name in `configurations`."}
ARM = {"arm": "`release` or `resident`."}
SEARCH = {"identity": "The hash of the search's recipe, which names it in the store."}
PAIRS = Meanings(
    "oom_pairs",
    "A row for each pair, which is both arms of one configuration with one seed. The *release* arm "
    "frees the rollout engine's memory while the model trains, and the *resident* arm keeps it. "
    "The columns are those of RLVRAMBench's published table.",
    {
        "pair_id": "The hash of the pair's recipe, which is its identity.",
        **CONFIGURATION,
        "training_seed": "The seed of both arms.",
        "model_family dataset": "The study's labels for the model and the task, or their names.",
        "risk_tier": "The study's own label for the configuration.",
        "algorithm": "`grpo` for the built-in trial, and `command` for a command of your own.",
        "release_success resident_success": "1 if that arm completed, and otherwise 0.",
        "release_rescues_failure": "1 if only release completed, and otherwise 0.",
        "resident_rescues_failure": "1 if only resident completed, and otherwise 0.",
        "both_success": "1 if both completed, and otherwise 0.",
        "resident_minus_release_peak_mib": (
            "The difference in peak memory, in MiB. It is given only where both arms completed."
        ),
        "resident_minus_release_elapsed_seconds": "The same for the trials' times, in seconds.",
        "release_dominant_phase resident_dominant_phase": "The phase with that arm's highest peak.",
        "release_failure_kind resident_failure_kind": (
            "That arm's `status`, as in `oom_arms`. It is empty if the arm completed."
        ),
        "sequence": "Which arm ran first: `release_first` or `resident_first`.",
    },
)
OF_A_PAIR = some(PAIRS.columns, ["pair_id", "source_config_id", "training_seed"]) | ARM
TRIAL = {
    "status": (
        "`completed`, `diverged`, `PHASE_oom` for out of memory in that phase, or "
        "`rollout_init_memory` if the engine had too little memory to start."
    ),
    "failed_phase": "The phase in which the trial ran out of memory.",
    "failed_step": "The step in which it did.",
    "cap_mib": "The memory that each rank could use, in MiB.",
    "peak_mib": (
        "The highest peak of any phase, in MiB. This and the next four are empty for a trial that "
        "ran out of memory, whose peak is only a lower bound."
    ),
    "headroom_mib": (
        "What the peak left of the cap, in MiB. For a command on a CPU, memory that was reserved "
        "and never touched counts as used."
    ),
    "step_seconds": (
        "The median time of a step after the first, in seconds. A command that marks no steps "
        "counts as one step."
    ),
    "growth_mib": "The mean rise of the peak in a step, from the second step on, in MiB.",
    "growing": (
        "Whether the peak rose at each of those steps, on average by over 1 MiB and 0.2%. It is "
        "empty with fewer than three steps."
    ),
}
ARMS = Meanings(
    "oom_arms",
    "A row for each arm of each pair.",
    {
        **OF_A_PAIR,
        **TRIAL,
        "first_reward last_reward": "The built-in trial's mean reward at its first and last step.",
        "evidence": "For a command, the words of its log that show how it failed.",
        "published_as": "The published configuration that has this arm's settings, if one does.",
    },
)
PHASES = Meanings(
    "oom_phases",
    "A row for each arm of each pair, and each phase that it reached.",
    {
        **OF_A_PAIR,
        "phase": "The part of the trial, such as `rollout` or `actor_update`.",
        "peak_mib": "The phase's peak memory, in MiB. Where it ran out, this is a lower bound.",
        "ran_out": "Whether the arm ran out of memory in this phase.",
        "cap_mib": TRIAL["cap_mib"],
        "reserved_mib": "On CUDA, the peak with the allocator's cache, in MiB.",
    },
)
BOUNDARY = Meanings(
    "oom_boundary",
    "With `boundary`, a row for each configuration that was searched and each arm.",
    {
        **CONFIGURATION,
        **ARM,
        "fits_from_mib": "The least cap that the arm fits, in MiB. It is empty if none was enough.",
        "fails_at_mib": "The highest cap at which a trial failed, in MiB.",
        "failed_phase": "The phase in which that trial ran out of memory.",
        "confirmed": "Whether the cap one step below `fits_from_mib` failed, and none above it.",
        "growing": "Whether the peak grew with each step in any of the trials.",
        "trials": "The number of trials.",
        "cap_mib": "The configuration's own cap, in MiB.",
        **SEARCH,
    },
)
BOUNDARY_TRIALS = Meanings(
    "oom_boundary_trials",
    "A row for each trial of those searches.",
    CONFIGURATION | ARM | TRIAL,
)
SETTINGS = Meanings(
    "oom_search",
    "With `search`, a row for each configuration that was searched and each combination of its "
    "settings. A combination that was not tried has the `status` `must_fail`.",
    {
        **CONFIGURATION,
        "settings": "The combination, as in `actor_micro_batch=8 release=true`.",
        "tried": "Whether it was run. One that needs no less memory than a failed one is not.",
        "implied_by": "For a combination that was not tried, the failed one that rules it out.",
        **TRIAL,
        "safe": "Whether it completed, left `headroom_percent` free, and is not `growing`.",
        "fastest_safe": "Whether it has the lowest `step_seconds` among the safe ones.",
        "headroom_percent": "The share of the cap that safe settings leave free, in percent.",
        **SEARCH,
    },
)
AUDIT = audit_of("oom", "The configuration, the seed and the arm.")
TABLES = (PAIRS, ARMS, PHASES, BOUNDARY, BOUNDARY_TRIALS, SETTINGS, AUDIT)
