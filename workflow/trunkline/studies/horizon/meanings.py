"""What the columns of a sweep's tables mean."""

from trunkline.report.meanings import (
    ANY_NAME,
    DECISION,
    FRESH,
    GAP,
    MEASURE,
    OF_A_RUN,
    Meanings,
    audit_of,
    ends,
    some,
)
from trunkline.spec.functions import OPTION
from trunkline.spec.settings import SETTINGS

NAMES = Meanings(
    "Names of a line",
    "A line is one of the things that a sweep compares, such as one optimizer at one model size. "
    "These columns say which line a row belongs to. Apart from `method`, a table has only those "
    "that the study names. Where one cell names a whole line, it has these names with commas "
    "between them, as in `sync, small, muon`.",
    {
        "method": (
            "The training method, which is `sync` unless the study names others. It is empty where "
            "the entries of `lines` differ in it."
        ),
        "line": "The entry of `lines`, followed by any names of its own short forms.",
        "model": "The entry of `models`.",
        "optimizer": "The entry of `optimizers`.",
        "mix": "The entry of `mixes`, or of `corpora` where each is trained on alone.",
        "tokenizer": "The entry of `tokenizers`.",
        "architecture": "The entry of `architectures`.",
        "parent_line": "The line of the earlier stage that it continues.",
    },
)
TUNED = Meanings(
    "Settings of a sweep",
    "These columns give a configuration. The tables always have `lr`, `beta1` and `beta2`, and "
    "each other setting that a grid tunes. [The study file](../config/README.md#horizon) has the "
    "defaults.",
    {
        **{s.column: f"The key `{s.place}`. {s.description}" for s in SETTINGS},
        OPTION + ANY_NAME: "The value of an option of your own code, as text.",
    },
)
HORIZON = {
    "horizon": "The budget as the study gives it: in tokens per parameter, tokens or FLOPs.",
}
RUNS = Meanings(
    "horizon_runs",
    "A row for each run of the sweep, and for each imported run that has a result.",
    {
        "identity": "The hash of the run's recipe, which names it in the store.",
        **HORIZON,
        "seed": "The seed, which sets the initial weights and the order of the samples.",
        "tokens": "The tokens that the run trains on: its budget, rounded to whole steps.",
        "start_tokens": (
            "The tokens already trained in the saved state from which the run's last job took "
            "over. It is 0 for a run from scratch."
        ),
        "status": "`completed` or `diverged`.",
        "loss": (
            "The mean cross-entropy on the validation split, in nats per token. It is empty if the "
            "run diverged."
        ),
        "passes": (
            "How many times the run read the corpus that it read most often. It is known only for "
            "a corpus that was prepared in full."
        ),
        f"passes_{ANY_NAME}": "The same for each entry of `corpora`.",
        "params": "The model's number of parameters, with the embedding.",
        "active_params": (
            "Those less the weights of the experts that a token is not sent to. Fits over sizes "
            "and IsoFLOP profiles count these."
        ),
        "fork_tokens": (
            "The tokens before the run's decay starts, which longer runs share. It is 0 under the "
            "cosine schedule."
        ),
        "tokens_per_second": (
            "The training speed of the run's last job. It is empty if that job took fewer than 20 "
            "steps, or diverged."
        ),
        "timed_on": "The number and model of the GPUs that gave that speed. On a CPU it is empty.",
        "mfu": (
            "[The share of the GPUs' peak FLOPs](gpu.md#how-much-of-the-card-a-run-uses) that the "
            "run reached, from 0 to 1. It is empty on a CPU, an unknown GPU or your own model."
        ),
        **OF_A_RUN,
        "published_recipe": "Whether the run has the recipe of the published horizon study.",
        **MEASURE,
        "flops": "Only with budgets in FLOPs: that budget.",
        "forecast": "Only in a study with a forecast: whether the run's settings were forecast.",
        "imported": (
            "Whether the run was trained elsewhere and is listed under `imported`. Such a row has "
            "no identity, and enters no winner, fit or comparison."
        ),
    },
    (NAMES, TUNED),
)
BEST = Meanings(
    "horizon_best",
    "A row for the winner of each line at each horizon. The winner has the lowest mean loss among "
    "the configurations that completed with every seed. In this table and in the sweep's fits and "
    "comparisons, a loss is the validation loss in nats per token. Under `choose_by` it is the "
    "`measure`, in that metric's unit. `horizon_best.tex` has the winners for LaTeX.",
    {
        **some(RUNS.columns, ["horizon", "tokens", "params", "active_params"]),
        "seeds": "The number of seeds with which the winner has a loss, `winner_seeds` included.",
        "loss_mean loss_sd": "The mean and the standard deviation of its loss over those seeds.",
        "at_grid_edge": (
            "Whether the winner has the lowest or highest value that was tried of a tuned number, "
            "or the only lr. A better value may then lie beyond."
        ),
        "edge_settings": "The names of those settings, with spaces between them.",
        "configs": "The number of configurations that were tried at this horizon.",
        "lr_optimum": (
            "[The best lr between the grid's points](fitting.md#the-best-lr), from a parabola in "
            "log lr. It is empty unless the rates on both sides of the winner are worse."
        ),
        "runner_up": "The settings of the configuration that came second.",
        "lead": "Its loss minus the winner's, averaged over the seeds that chose between them.",
        **ends("lead", "It is paired by seed, and empty with one."),
        **FRESH,
        **some(MEASURE, ["measure", "unit"]),
    },
    (NAMES, TUNED),
)
NO_LIMIT = "An end is 0 or `inf` where the data set no limit."
FIT = Meanings(
    "horizon_fit",
    "A row for each line, with [the fit](fitting.md#over-tokens) of L = E + A D^-alpha to its "
    "winners, where L is the loss and D the tokens.",
    {
        "E": "The loss that the curve approaches with endless tokens.",
        "A": "The curve's coefficient, for D in tokens.",
        "alpha": "The exponent of the tokens.",
        **ends("alpha", NO_LIMIT),
        "holdout_error": (
            "The predicted minus the measured loss at the longest horizon, for a fit without it."
        ),
        "horizons": "The number of horizons that have a winner.",
        "E_without_shortest alpha_without_shortest": "The fit without the shortest horizon.",
        "note": "Why the fit is doubtful or missing, or has no band. Otherwise it is empty.",
        "lr_exponent": "The exponent with which `lr_optimum` follows the tokens.",
        **ends("lr_exponent"),
        "lr_optima": "The number of horizons that `lr_exponent` rests on.",
    },
    (NAMES,),
)
JOINT_FIT = Meanings(
    "horizon_joint_fit",
    "A row for each set of lines that differ only in their model, with "
    "[the fit](fitting.md#over-sizes) of L = E + A N^-alpha + B D^-beta to their winners, where N "
    "is the parameters and D the tokens.",
    {
        "E": "The loss that the fit approaches with endless parameters and tokens.",
        "A alpha": "The coefficient and the exponent of the parameters.",
        **ends("alpha", NO_LIMIT),
        "B beta": "The coefficient and the exponent of the tokens.",
        **ends("beta", NO_LIMIT),
        "holdout_error": (
            "The predicted minus the measured loss of the run with the most compute, for a fit "
            "without it."
        ),
        "objective": "What the fit minimized: the summed Huber loss of the log residuals.",
        "points sizes": "The numbers of winners and of model sizes in the fit.",
        "E_without_shortest alpha_without_shortest beta_without_shortest": (
            "The fit without the shortest run of each size."
        ),
        "params_exponent": "The exponent with which the best size grows with compute, by the fit.",
        "flops": "The compute of the costliest run, counted as 6 N D FLOPs.",
        "optimal_params optimal_tokens": "The parameters and tokens that spend `flops` best.",
        **ends("optimal_params", "Like those, it is empty if the runs do not fix the best size."),
        "optimal_loss": "The loss that the fit predicts for those.",
        "note": "Why the fit is doubtful or missing, or lacks an interval. Otherwise it is empty.",
    },
    (NAMES,),
)
PAIR = some(GAP, ["a b"])
COMPARISON = Meanings(
    "horizon_comparison",
    "A row for each two lines that differ in one name, and each horizon. It "
    "[compares their winners](fitting.md#between-lines). With `winner_seeds`, only those count.",
    {
        **PAIR,
        "horizon": "The horizon of a. That of b is the same, or else has the same tokens.",
        **GAP,
        "tokens_to_match": "The tokens that b needs to reach the loss that a has here.",
        "token_speedup": "`tokens_a` over `tokens_to_match`. Above 1, b needs fewer tokens.",
        **ends("token_speedup", "It needs two seeds, for each of which b's losses bracket a's."),
        "wall_clock_speedup": (
            "`token_speedup` times b's training speed over a's. It is empty unless both were timed "
            "steadily on one kind of GPU."
        ),
        "configs_a configs_b": "The number of configurations that each tried at this horizon.",
        "matched_configs": "The number of configurations that both completed with every seed.",
        "matched_a_lower": "In how many of those a has the lower mean loss.",
        "note": "How a speed-up without an interval was estimated, or a bound where there is none.",
        "speedup_over speedup_under": (
            "A bound on the speed-up by the mean losses, where a's loss lies beyond all of b's."
        ),
    },
)
SPEEDUP = Meanings(
    "horizon_speedup",
    "A row for each two such lines, with the speed-up pooled over the horizons at which it has an "
    "interval.",
    {
        **PAIR,
        "horizons seeds": "The numbers of horizons and of seeds that are pooled.",
        "token_speedup": "The geometric mean of b's token speed-up over a.",
        **ends("token_speedup", "Each seed counts once, with its mean over the horizons."),
    },
)
ISOFLOP = Meanings(
    "horizon_isoflop",
    "With budgets in FLOPs, a row for each set of lines that differ only in their model, and each "
    "budget. It gives [the best size at that compute](fitting.md#at-equal-compute).",
    {
        "flops": "The budget, in FLOPs.",
        "best_params": "The number of parameters at which the interpolated loss is lowest.",
        "best_loss": "That loss.",
        "at_edge": "Whether the best size is the smallest or the largest that was tried.",
        "sizes": "The number of sizes that were tried.",
        "size_to_add": "At an edge, the parameters of the next size beyond it.",
    },
    (NAMES,),
)
ISOFLOP_FIT = Meanings(
    "horizon_isoflop_fit",
    "A row for each such set of lines, with the power law best_params = scale * flops^exponent.",
    {
        "exponent": "The exponent with which the best size grows with compute.",
        **ends("exponent", "It needs three budgets."),
        "scale": "The law's coefficient, for sizes in parameters and compute in FLOPs.",
        "budgets": "The number of budgets that it rests on. Those at an edge are left out.",
    },
    (NAMES,),
)
TRENDS = Meanings(
    "horizon_trends",
    "Under `prune: model`, a row for each line and each of lr and batch size that it tunes. It "
    "says [how the best value moves](fitting.md#the-best-lr) with tokens and size.",
    {
        "setting": "`lr` or `batch_size`.",
        "tokens_exponent": "The exponent with which the best value follows the tokens.",
        **ends("tokens_exponent"),
        "params_exponent": "The same for the parameters, where lines differ only in their model.",
        **ends("params_exponent"),
        "predicted_tokens": "Ten times the tokens of the line's longest run.",
        "predicted": "The best value for a run of that length, if the power law goes on.",
        **ends("predicted"),
        "note": "Why there is no trend. Otherwise it is empty.",
    },
    (NAMES,),
)
DECISIONS = Meanings(
    "horizon_decisions",
    "A row for each choice that [the search](pruning.md) made about a configuration.",
    HORIZON | DECISION,
    (NAMES, TUNED),
)
CURVES = Meanings(
    "horizon_curves",
    "A row for each point of a training curve. Each line has the curves of its last winner's "
    "configuration at every horizon, with one seed.",
    {
        **some(RUNS.columns, ["seed", "horizon"]),
        "part": "`trunk` for the steps that the horizons share, and `decay` for a run's own.",
        "tokens": "The tokens trained so far, averaged over the point's steps.",
        "train_loss": "The training loss in nats per token, averaged over those steps.",
    },
    (NAMES, TUNED),
)
METRICS = Meanings(
    "horizon_metrics",
    "A row for each value that the function of `metrics` has returned, and for a model's auxiliary "
    "loss. It has the longest run of each configuration and seed.",
    {
        **some(RUNS.columns, ["identity", "seed", "horizon"]),
        "winner": "Whether the run is its line's winner at the longest horizon.",
        "step tokens": "The steps and the tokens trained so far.",
        "metric": "The value's name. `aux_loss` is what the model added to its training loss.",
        "value": "The value. That of `aux_loss` is a mean over some steps, on the first rank.",
    },
    (NAMES, TUNED),
)
FORECAST = Meanings(
    "horizon_forecast",
    "A row for each line of a model with [`forecast: true`](fitting.md#forecasts), with the "
    "settings that were predicted and trained.",
    {
        "horizon": "The line's longest horizon, which the forecast is for.",
        "params tokens": "The active parameters and the tokens of that run.",
        "loss": "The forecast loss. It is empty if the smaller models vary too little.",
        **ends("loss", "It is empty if no back-test was possible."),
        "measured": "The mean loss that the run then had.",
        "reach": "The factor from the nearest run of the ladder, in size and tokens together.",
        "against": "The line that its gap is taken to: the baseline, or else the first.",
        "gap": "The forecast of its loss minus that line's.",
        **ends("gap"),
        "verdict margin": "The verdict on that gap, and the `margin` of `winner_seeds` if any.",
        "measured_gap": "The difference of the mean losses that the two then had.",
        "params_to_add tokens_to_add": "The rung to add, if an interval or a verdict is lacking.",
    },
    (NAMES, TUNED),
)
BACK_TESTS = Meanings(
    "horizon_back_tests",
    "A row for each run of a ladder that a forecast's back-tests left out and predicted.",
    {
        "of": "`loss` or `gap`.",
        "params tokens": "The run that was left out.",
        "reach": "Its factor from the nearest run that was kept.",
        "predicted measured": "What the rest predicted for it, and what it had.",
    },
    (NAMES,),
)
MIX = Meanings(
    "horizon_mix",
    "A row for each [search for a mix](data.md#finding-the-best-mix). It has the names of the line "
    "that made the trials. The verdicts are in `horizon_comparison`.",
    {
        "horizon": "The horizon of the trials.",
        "searched": "`all` for a `search`, and `decay` for a `decay_search`.",
        "trials": "How many trials gave scores.",
        "held_out_correlation": "Spearman's correlation of their scores with fits without them.",
        "predicted": "The score of `choose_by` that the mix should have, at that size and horizon.",
        "measured": "The mean score that it then had there, on the fresh seeds.",
        f"weight_{ANY_NAME}": "The share of each corpus in the mix that was found.",
        f"most_{ANY_NAME}": "The largest share that `max_passes` allows it.",
    },
    (NAMES,),
)
MIX_TRIALS = Meanings(
    "horizon_mix_trials",
    "A row for each trial of a search for a mix. `trunkline mix` can read it.",
    {
        "trial identity": "Its number, and the hash of its recipe.",
        f"weight_{ANY_NAME}": "The share of each corpus.",
        f"score_{ANY_NAME}": "Its score on each evaluation. It is empty if the run diverged.",
    },
    (NAMES,),
)
MIX_EFFECTS = Meanings(
    "horizon_mix_effects",
    "A row for what each corpus does for each evaluation, by the law fitted to a search's trials.",
    {
        "evaluation metric corpus": "The names of those.",
        "worth": "What a token of the corpus is worth to the evaluation, if the best one's is 1.",
        "effect": "The change in the score if a tenth of an equal mix is given to the corpus.",
    },
    (NAMES,),
)
AUDIT = audit_of("horizon", "The run or the line that the finding is about.")
TABLES = (
    *(RUNS, BEST, FIT, JOINT_FIT, COMPARISON, SPEEDUP),
    *(ISOFLOP, ISOFLOP_FIT, TRENDS, DECISIONS, CURVES, METRICS),
    *(FORECAST, BACK_TESTS, MIX, MIX_TRIALS, MIX_EFFECTS, AUDIT),
)
