"""A single fine-tune in sentences."""

from collections.abc import Iterator

from trunkline.report.prose import Tables, count, escape


def finetune_section(tables: Tables) -> Iterator[str]:
    (run,) = tables("finetune").to_dict("records")
    yield "## Fine-tune"
    if run["status"] != "completed":
        yield f"The fine-tune of {escape(run['base'])} **diverged at step {run['steps']:,}**."
        return
    yield (
        f"{escape(run['base'])} trained for {count(run['steps'], 'step')} on {run['tokens']:,} "
        f"tokens, which is {run['passes']:.2f} passes over its data, at "
        f"{run['tokens_per_second']:,.0f} tokens a second. Its loss went from "
        f"{run['first_loss']:.4f} to {run['final_loss']:.4f}, the mean of the last tenth of the "
        f"steps. `trunkline export {run['identity'][:12]} DIR` writes its weights."
    )
    counts = (run["rows"], run["rows_cut"], run["rows_without_targets"])
    yield f"- These are training losses: nothing was held out.\n- {rows_lost(*counts)}"


def rows_lost(rows: float, cut: float, without_targets: float) -> str:
    return (
        f"{cut:,.0f} of {rows:,.0f} rows were cut at the length limit, and {without_targets:,.0f} "
        "had no target and were left out."
    )
