"""Every setting of a pretraining run, in one list.

A setting is one value that a sweep can fix, tune or compare. The study's keys, the grid, the named
entries, the tables' columns and the reference all derive from `SETTINGS`. Its flags also say which
runs can share a trunk or a measured speed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from trunkline.spec.base import (
    Beta,
    Count,
    NonNegative,
    Percent,
    Positive,
    Precision,
    Share,
    Text,
    Whole,
)
from trunkline.spec.functions import (
    LLAMA_PARTS,
    OPTION,
    AnyLoss,
    AttentionName,
    MlpName,
    ModelName,
    OptimizerName,
)
from trunkline.spec.optimizers import MuonScale
from trunkline.spec.schedule import DecayShape

# The mapping of the horizon section that holds a setting. Those of "run" stand in the section.
Group = Literal["model", "optimizer", "schedule", "run"]


@dataclass(frozen=True)
class Setting:
    """All that the study file, the grid, the tables and the reference know of one setting.

    Only None means that a setting has no value. Zero and false are values like any other.
    """

    # Its name in a grid, where it must be unique.
    name: str
    # The annotation that checks one value.
    type: Any
    # For a setting that is added later, the value that keeps the old behaviour.
    default: Any
    group: Group
    # Its line in the reference.
    description: str
    # Its name within its group and in a table, where those differ from `name`.
    key_name: str | None = None
    column_name: str | None = None
    # Whether our Llama cannot be built without it.
    is_size: bool = False
    # Runs that differ only in settings that leave the speed alone share their measured speed.
    changes_speed: bool = True
    # Runs that differ only in settings that act after the fork share their trunk.
    after_fork: bool = False
    # The built-in optimizers that have it, where not all do.
    only_for: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        return self.key_name or self.name

    @property
    def column(self) -> str:
        return self.column_name or self.name

    @property
    def place(self) -> str:
        """Where it stands in the horizon section, as in `optimizer.lr`."""
        return self.key if self.group == "run" else f"{self.group}.{self.key}"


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
        "A gradient with a larger norm is scaled down to this one.",
        changes_speed=False,
    ),
    Setting(
        "batch_size",
        Count,
        16,
        "run",
        "The number of sequences in a step, over all ranks and workers.",
    ),
    Setting(
        "micro_batch",
        Count,
        None,
        "run",
        "The number of sequences in one forward pass. By default it is a rank's whole share of "
        "the batch, or on a GPU as much of that as fits.",
    ),
    Setting(
        "schedule",
        Literal["wsd", "cosine"],
        "wsd",
        "schedule",
        "The shape of the schedule. With `wsd` (warm-up, stable, decay), a longer run continues a "
        "shorter one. With `cosine`, every run trains from scratch.",
        key_name="kind",
        changes_speed=False,
    ),
    Setting(
        "warmup_steps",
        Whole,
        20,
        "schedule",
        "The length of the warm-up in steps. It must end before the shortest run starts to decay.",
        changes_speed=False,
    ),
    Setting(
        "decay_percent",
        Percent,
        10,
        "schedule",
        "For `wsd`: the percentage of a run's steps, at its end, in which the rate decays.",
        changes_speed=False,
        after_fork=True,
    ),
    Setting(
        "final_percent",
        Percent,
        10,
        "schedule",
        "For `cosine`: the last rate, in percent of the peak.",
        changes_speed=False,
    ),
    Setting("layers", Count, None, "model", "The number of decoder layers.", is_size=True),
    Setting("width", Count, None, "model", "The hidden size.", is_size=True),
    Setting("heads", Count, None, "model", "The number of attention heads.", is_size=True),
    Setting(
        "ffn_width",
        Count,
        None,
        "model",
        "The hidden size of the feed-forward layers.",
        is_size=True,
    ),
    Setting("context", Count, None, "model", "The number of tokens in a sequence.", is_size=True),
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
        "The training loss: `nll` (cross-entropy), `chunked_nll` (the same in less memory), or "
        "your own `module:function`.",
        column_name="loss_function",
    ),
    Setting(
        "loss_chunk",
        Count,
        1024,
        "run",
        "For `chunked_nll`: the number of tokens whose logits are held at once. On a GPU, a job "
        "picks its own unless you give one.",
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
        "For `wsd`: the curve along which the rate falls to zero.",
        changes_speed=False,
        after_fork=True,
    ),
    Setting(
        "kv_heads",
        Count,
        None,
        "model",
        "The number of key and value heads. By default there are as many as `heads`.",
    ),
    Setting(
        "qk_norm",
        bool,
        False,
        "model",
        "Apply an RMSNorm to each head's queries and keys, as Qwen3 does.",
    ),
    Setting(
        "untie_head",
        bool,
        False,
        "model",
        "Give the output head weights of its own, apart from the embedding.",
    ),
    Setting(
        "parametrization",
        Literal["standard", "mup"],
        "standard",
        "model",
        "With `mup`, the best learning rate of a small model carries over to larger ones.",
    ),
    Setting(
        "base_width",
        Count,
        None,
        "model",
        "For `mup`: the width at which rates and logits are not rescaled. The attention's scale "
        "and the first weights are muP's at any width.",
    ),
    Setting(
        "base_layers",
        Count,
        None,
        "model",
        "For `mup`: the depth at which the layers' outputs are not rescaled. Without this key, "
        "nothing is rescaled with depth.",
    ),
    Setting(
        "z_loss",
        NonNegative,
        0.0,
        "run",
        "The weight of the z-loss, which adds the softmax's squared log-normalizer to the "
        "training loss.",
    ),
    Setting(
        "momentum",
        Beta,
        0.95,
        "optimizer",
        "For `muon`: the decay of its momentum.",
        changes_speed=False,
        only_for=("muon",),
    ),
    Setting(
        "muon_scale",
        MuonScale,
        "match_rms_adamw",
        "optimizer",
        "For `muon`: how its updates are scaled, under torch's names. The default matches the "
        "size of AdamW's updates, so that one lr serves both.",
        changes_speed=False,
        only_for=("muon",),
    ),
    Setting(
        "adamw_lr_ratio",
        Positive,
        1.0,
        "optimizer",
        "For `muon` and `soap`: AdamW trains the embedding, the head and the norms beside them, "
        "with this multiple of `lr`.",
        changes_speed=False,
        only_for=("muon", "soap"),
    ),
    Setting(
        "precondition_every",
        Count,
        10,
        "optimizer",
        "For `soap`: the steps between updates of its eigenvectors.",
        only_for=("soap",),
    ),
    Setting(
        "beta3",
        Share,
        0.9999,
        "optimizer",
        "For `ademamix`: the decay of its slow average.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
    Setting(
        "slow_weight",
        NonNegative,
        5.0,
        "optimizer",
        "For `ademamix`: the weight of its slow average, which its paper calls alpha.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
    Setting(
        "slow_warmup_steps",
        Whole,
        0,
        "optimizer",
        "For `ademamix`: the steps over which `beta3` and `slow_weight` rise to their values.",
        changes_speed=False,
        only_for=("ademamix",),
    ),
    Setting(
        "activation",
        Literal["silu", "gelu", "gelu_tanh", "relu", "relu2"],
        "silu",
        "model",
        "The function that gates the feed-forward layers. `relu2` is the square of `relu`.",
    ),
    Setting(
        "window",
        Count,
        None,
        "model",
        "A token attends only to the last so many, with itself among them.",
    ),
    Setting(
        "document_mask", bool, False, "model", "A token attends only to those of its own document."
    ),
    Setting(
        "rope_base",
        Positive,
        10_000.0,
        "model",
        "The base of the rotary positions' wavelengths.",
        changes_speed=False,
    ),
    Setting(
        "mlp",
        MlpName,
        "llama",
        "model",
        "The feed-forward part of each layer: `llama`, or your own `module:Class`.",
    ),
    Setting(
        "attention",
        AttentionName,
        "llama",
        "model",
        "The attention of each layer: `llama`, or your own `module:Class`.",
    ),
    # In a table, "architecture" is the name of an entry of `architectures`.
    Setting(
        "model_type",
        Text,
        None,
        "model",
        "Build this causal model of Transformers, such as `qwen3_moe`, in place of our Llama.",
        key_name="architecture",
    ),
)
BY_NAME = {setting.name: setting for setting in SETTINGS}
SETTING_COLUMNS = {setting.name: setting.column for setting in SETTINGS}


def settings_of(group: Group) -> list[Setting]:
    return [setting for setting in SETTINGS if setting.group == group]


MODEL_SIZES = [setting.name for setting in SETTINGS if setting.is_size]
# What changes our Llama beside its sizes. At its default, such an option stays out of identities.
MODEL_OPTIONS = [
    setting
    for setting in settings_of("model")
    if not setting.is_size and setting.key not in ("function", "architecture", *LLAMA_PARTS)
]
OWN_SETTINGS = [setting for setting in SETTINGS if setting.only_for]
AFTER_FORK = [setting for setting in SETTINGS if setting.after_fork]
SAME_SPEED = [setting for setting in SETTINGS if not setting.changes_speed]


def in_order(names: Iterable[str]) -> list[str]:
    """List the settings among these names in the order of `SETTINGS`, then a user's options."""
    given = set(names)
    options = sorted(name for name in given if name.startswith(OPTION))
    return [name for name in BY_NAME if name in given] + options


def without(recipe: dict[str, Any], settings: Iterable[Setting]) -> dict[str, Any]:
    """Remove these settings from a recipe's JSON. A group that has nothing left goes too."""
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
