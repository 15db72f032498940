"""What each figure shows, for the summary and the report."""

CAPTIONS = {
    "horizon": (
        "The best validation loss at each token budget, with each seed, the fitted curve and its "
        "95% band. Where there is a fit, or a second line, further panels show the distance from "
        "the fit and the gap between lines, paired by seed."
    ),
    "horizon_lr": ("Validation loss against the learning rate at each horizon, with the winner."),
    "horizon_curves": (
        "The training loss along the last winner's trunk, and the decays that leave it."
    ),
    "horizon_sizes": (
        "The best loss of each model against tokens and compute, with the fit over sizes."
    ),
    "variants": (
        "Peak memory and time of arm b over arm a, and the gap between their losses, for each "
        "set-up. With several seeds, bars are 95% intervals."
    ),
    "variants_curves": ("The training losses of both arms over each other, for each set-up."),
    "finetune": ("What the fine-tune logged at each step."),
    "oom": (
        "Which arms finished in each configuration, and where they were measured, each phase's "
        "peak memory under the cap and the results of the searches."
    ),
    "imported": ("The loss curves of runs that were trained elsewhere."),
}
