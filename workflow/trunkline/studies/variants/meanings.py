"""What the columns of a variants study's tables mean."""

from trunkline.report.meanings import Meanings, audit_of, ends, some
from trunkline.studies.finetune.meanings import ROWS, STEP

ARM = {"arm": "`a` or `b`."}
PAIRS = Meanings(
    "variants",
    "A row for each pair, which is both arms of one set-up with one seed. A column that ends in "
    "`_a` or `_b` is about that arm. Gaps and ratios are empty unless both arms completed. Losses "
    "are training losses, in nats per target token.",
    {
        "variant": "The set-up, by its name in `changes`.",
        "seed": "The seed of both arms.",
        "identity": "The hash of the pair's recipe, which names it in the store.",
        "arm_a arm_b": "The keys that set the arm apart, as in `loss=nll`.",
        "status_a status_b": (
            "`completed`, `diverged`, or `oom` for out of memory. A published arm can also be "
            "`stopped` or `missing`."
        ),
        "verdict": (
            "`agrees` if the first loss and gradient are [the same to within "
            "rounding](variants.md#how-a-pair-is-measured), and else `differs`. It is `incomplete` "
            "if an arm did not complete, or its first gradient is unknown."
        ),
        "first_loss_gap": "The distance between the first step's losses, over the larger of them.",
        "first_gradient_gap": (
            "The distance between the first step's gradients, over the larger norm. It is "
            "estimated from a sketch of each."
        ),
        "max_loss_gap median_loss_gap": (
            "The largest and the median absolute difference between the arms' losses at one step."
        ),
        "final_loss_gap": "The mean loss over the last tenth of the steps, b minus a.",
        "peak_ratio": "The peak memory of b over that of a.",
        "time_ratio": "The mean time of a step of b over that of a, without the first two steps.",
        "peak_mib_a peak_mib_b": "The [peak memory](methods.md#pairs) of any one rank, in MiB.",
        "steps_a steps_b": "The number of steps that have a loss.",
        "failed_step_a failed_step_b": (
            "The step at which the arm ran out of memory. It is 0 if the weights did not fit."
        ),
        "tokens_per_second_a tokens_per_second_b": "The speed, without the first two steps.",
        **{f"{name}_a {name}_b": meaning for name, meaning in ROWS.items()},
        "note": "What else bears on the result, such as ranks that shared cores.",
    },
)
SUMMARY = Meanings(
    "variants_summary",
    "A row for each set-up, with its pairs taken together over the seeds.",
    {
        "variant": PAIRS.columns["variant"],
        "pairs": "The number of pairs.",
        "finished": "In how many of them both arms completed. The means are over those.",
        "peak_ratio": "The geometric mean of b's peak memory over a's.",
        **ends("peak_ratio"),
        "time_ratio": "The geometric mean of b's time for a step over a's.",
        **ends("time_ratio"),
        "final_loss_gap": "The mean of b's final loss minus a's, in nats per target token.",
        **ends("final_loss_gap"),
        "peak_ratio_verdict time_ratio_verdict final_loss_gap_verdict": (
            "Whether b is `better` or `worse` in that, or it is `undecided`. Each is corrected for "
            "the number of set-ups."
        ),
        "max_loss_gap": "The largest `max_loss_gap` of any pair, in nats per target token.",
        "median_loss_gap": "The median of the pairs' `median_loss_gap`, in the same unit.",
        "verdict": "The worst verdict of any pair: `differs`, then `incomplete`, then `agrees`.",
    },
)
LONGEST = Meanings(
    "variants_longest",
    "With `longest`, a row for each set-up that was searched and each arm.",
    {
        "variant": PAIRS.columns["variant"],
        **ARM,
        "longest": "The longest rows that fit, in tokens. It is 0 if none did.",
        "fails_at": "The shortest length that ran out of memory, in tokens.",
        "limited_by": "What ended the search: `memory`, the `model`'s own limit, or `up_to`.",
        "peak_mib": "The peak memory with the longest rows, in MiB.",
        "cap_mib": "The memory that a trial could use, in MiB. Empty means the whole GPU.",
        "trials": "The number of lengths that were tried.",
        "identity": "The hash of the search's recipe.",
    },
)
STEPS = Meanings(
    "variants_steps",
    "A row for each pair, arm and step.",
    {**some(PAIRS.columns, ["variant", "seed"]), **ARM, **STEP},
)
TABLES = (PAIRS, SUMMARY, LONGEST, STEPS, audit_of("variants", "The set-up, the seed and the arm."))
