"""A single fine-tune's record, under the keys of the published `train_stats.json`."""

from typing import Any

from trunkline.store.store import Record


def train_stats(record: Record, base: str | None = None) -> dict[str, Any]:
    recipe, result = record.recipe, record.result
    tokens = sum(result["step_tokens"])
    seconds = sum(result["step_seconds"])
    losses = result["losses"]
    parallel = recipe.get("parallel", "ddp" if recipe["world_size"] > 1 else "single")
    extras = [name for name in ("ulysses", "lora") if name in recipe]
    reduction = ", fp32 grad reduce" if recipe["world_size"] > 1 else ""
    return {
        "base": base or result["base"],
        "method": "-".join([parallel, *extras, "trunkline"]),
        "n_rows": result["rows"]["conversations"],
        # The source does not say what this counts.
        "n_self": None,
        "n_sequences": result["sequences"],
        "n_tokens": tokens,
        "world": recipe["world_size"],
        "micro_batch": recipe["batch_size"],
        "accum": recipe["accumulation"],
        "steps": len(losses),
        "lr": recipe["optimizer"]["lr"],
        "optim": f"AdamW fused, fp32 master, {recipe['precision']} compute{reduction}",
        "loss_curve": losses,
        "loss_first": losses[:1],
        "loss_last": losses[-1:],
        "train_seconds": seconds,
        "tokens_per_second": tokens / seconds,
        "resumed_from": result["resumed_from"],
    }
