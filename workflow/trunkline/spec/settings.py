"""Every setting of a pretraining run, in one list.

The study's keys, the grid, the named entries, the tables' columns and the reference derive from it.
"""

from collections.abc import Iterable
from typing import Any, Literal

from trunkline.spec.base import Beta, Count, NonNegative, Percent, Positive, Precision, Share, Whole
from trunkline.spec.functions import OPTION, AnyLoss, ModelName, OptimizerName
from trunkline.spec.optimizers import MuonScale
from trunkline.spec.schedule import DecayShape
from trunkline.spec.setting import Group, Setting

# This is the order of the tables' columns and of a grid's axes. Add a new setting at the end.
SETTINGS = (
    Setting("lr", Positive, 1e-3, "optimizer", "The peak learning rate.", changes_speed=False),
    Setting(
        "beta1", Beta, 0.9, "optimizer", "The decay of AdamW's first moment.", changes_speed=False
    ),
    Setting(
        "beta2", Beta, 0.98, "optimizer", "The decay of AdamW's second moment.", changes_speed=False
    ),
    Setting("eps", Positive, 1e-8, "optimizer", "AdamW's epsilon.", changes_speed=False),
    Setting(
        "weight_decay",
        NonNegative,
        0.1,
        "optimizer",
        "The weight decay of all tensors with two or more dimensions.",
        changes_speed=False,
    ),
    Setting(
        "clip",
        Positive,
        1.0,
        "optimizer",
        "The gradient's norm is cut to this.",
        changes_speed=False,
    ),
    Setting("batch_size", Count, 16, "run", "Sequences in a step, over all ranks and workers."),
    Setting(
        "micro_batch",
        Count,
        None,
        "run",
        "Sequences in one forward pass. By default, a rank's whole share of the batch.",
    ),
    Setting(
        "schedule",
        Literal["wsd", "cosine"],
        "wsd",
        "schedule",
        "The shape of the schedule. With `cosine`, every horizon trains from scratch.",
        key_name="kind",
        changes_speed=False,
    ),
    Setting(
        "warmup_steps",
        Whole,
        20,
        "schedule",
        "The length of the warm-up, which must end by the shortest horizon's fork.",
        changes_speed=False,
    ),
    Setting(
        "decay_percent",
        Percent,
        10,
        "schedule",
        "For `wsd`, the share of each run that decays.",
        changes_speed=False,
        after_fork=True,
    ),
    Setting(
        "final_percent",
        Percent,
        10,
        "schedule",
        "For `cosine`, the last rate as a share of the peak.",
        changes_speed=False,
    ),
    Setting("layers", Count, None, "model", "Decoder layers.", is_size=True),
    Setting("width", Count, None, "model", "The hidden size.", is_size=True),
    Setting("heads", Count, None, "model", "Attention heads.", is_size=True),
    Setting("ffn_width", Count, None, "model", "The feed-forward size.", is_size=True),
    Setting("context", Count, None, "model", "Tokens in a sequence.", is_size=True),
    Setting(
        "precision",
        Precision,
        "fp32",
        "run",
        "`bf16` is autocast over fp32 weights, which is slow on most CPUs.",
    ),
    # In a table, "loss" is the result.
    Setting(
        "loss",
        AnyLoss,
        "chunked_nll",
        "run",
        "The loss: `chunked_nll`, `nll`, or your own `module:function`.",
        column_name="loss_function",
    ),
    Setting(
        "loss_chunk", Count, 1024, "run", "The rows of logits that the chunked loss holds at once."
    ),
    Setting(
        "model_function",
        ModelName,
        "llama",
        "model",
        "The model: `llama`, or your own `module:function`.",
        key_name="function",
    ),
    Setting(
        "optimizer_function",
        OptimizerName,
        "adamw",
        "optimizer",
        "The optimizer: `adamw`, `muon`, `soap`, `lion`, `ademamix`, `schedule_free`, or your own "
        "`module:function`.",
        key_name="function",
    ),
    Setting(
        "decay_shape",
        DecayShape,
        "sqrt",
        "schedule",
        "For `wsd`, how the rate falls to zero.",
        changes_speed=False,
        after_fork=True,
    ),
    Setting(
        "kv_heads", Count, None, "model", "Key and value heads. By default, one for each head."
    ),
    Setting("qk_norm", bool, False, "model", "Norm each head's queries and keys, as Qwen3 does."),
    Setting("untie_head", bool, False, "model", "Give the head weights of its own."),
    Setting(
        "parametrization",
        Literal["standard", "mup"],
        "standard",
        "model",
        "With `mup`, the best rate of a small model carries over to larger ones.",
    ),
    Setting("base_width", Count, None, "model", "`mup`: the width at which nothing is scaled."),
    Setting(
        "base_layers",
        Count,
        None,
        "model",
        "`mup`: the same for depth. Without it, none is scaled.",
    ),
    Setting(
        "z_loss", NonNegative, 0.0, "run", "The weight of the squared log-normalizer in training."
    ),
    Setting(
        "momentum",
        Beta,
        0.95,
        "optimizer",
        "`muon`: the decay of its momentum.",
        changes_speed=False,
        only_for=("muon",),
    ),
    Setting(
        "muon_scale",
        MuonScale,
        "match_rms_adamw",
        "optimizer",
        "`muon`: the size of its steps, by torch's names. The default lets one lr serve AdamW too.",
        changes_speed=False,
        only_for=("muon",),
    ),
    Setting(
        "adamw_lr_ratio",
        Positive,
        1.0,
        "optimizer",
        "`muon`, `soap`: the rate of the AdamW that has the embedding, head and norms, over `lr`.",
        changes_speed=False,
        only_for=("muon", "soap"),
    ),
    Setting(
        "precondition_every",
        Count,
        10,
        "optimizer",
        "`soap`: the steps between updates of its eigenvectors.",
        only_for=("soap",),
    ),
    Setting(
        "beta3",
        Share,
        0.9999,
        "optimizer",
        "`ademamix`: the decay of its slow average.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
    Setting(
        "slow_weight",
        NonNegative,
        5.0,
        "optimizer",
        "`ademamix`: the weight of its slow average, which its paper calls alpha.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
    Setting(
        "slow_warmup_steps",
        Whole,
        0,
        "optimizer",
        "`ademamix`: the steps over which `beta3` and `slow_weight` rise to their values.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
)
BY_NAME = {setting.name: setting for setting in SETTINGS}
SETTING_COLUMNS = {setting.name: setting.column for setting in SETTINGS}


def settings_of(group: Group) -> list[Setting]:
    return [setting for setting in SETTINGS if setting.group == group]


MODEL_SIZES = [setting.name for setting in SETTINGS if setting.is_size]
# What changes our Llama beside its sizes. At its default, such an option stays out of identities.
MODEL_OPTIONS = [
    setting for setting in settings_of("model") if not setting.is_size and setting.key != "function"
]
OWN_SETTINGS = [setting for setting in SETTINGS if setting.only_for]
AFTER_FORK = [setting for setting in SETTINGS if setting.after_fork]
SAME_SPEED = [setting for setting in SETTINGS if not setting.changes_speed]


def in_order(names: Iterable[str]) -> list[str]:
    """The settings among these names in the list's order, followed by the user's options."""
    given = set(names)
    options = sorted(name for name in given if name.startswith(OPTION))
    return [name for name in BY_NAME if name in given] + options


def without(recipe: dict[str, Any], settings: Iterable[Setting]) -> dict[str, Any]:
    """A recipe's JSON without these settings. A group that has nothing left goes too."""
    rest = dict(recipe)
    for setting in settings:
        if setting.group == "run":
            rest.pop(setting.key, None)
        elif setting.group in rest:
            group = {key: value for key, value in rest[setting.group].items() if key != setting.key}
            rest[setting.group] = group
            if not group:
                del rest[setting.group]
    return rest
