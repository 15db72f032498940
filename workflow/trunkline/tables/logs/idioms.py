"""What each tool calls things in its printed log. A `#` stands for a number."""

import re

# Ways to write a line that the reader of names and numbers would not follow, each with a way that
# it does. A rewriting keeps the numbers in their order.
REWRITINGS = {
    "llm.c": [
        (r"\bs:#", "step #"),
        (r"(?<= )trl:", "loss:"),
        (r"(?<= )tel:", "val loss:"),
        (r"(?<=step # )eval:", "hellaswag:"),
    ],
    "nanoGPT": [
        (r"\bstep #: train loss (?=\S+, val loss \S+\s*$)", "step #: train_loss_estimate ")
    ],
    "build-nanogpt": [
        (r"^(\[\w+\]:? ?|#: )?# (train|val) (?=\S+$)", r"\1 step # \2 loss "),
        (r"^(\[\w+\]:? ?|#: )?# hella (?=\S+$)", r"\1 step # hellaswag "),
    ],
    "Megatron and GPT-NeoX": [
        (r"validation loss at (iteration +#) on test set", r"test \1"),
        (r"(validation|test) (?:loss|results) at (iteration +#)(?: on validation set)?", r"\1 \2"),
        (r"validation loss at the end of training for test data", "test:"),
        (r"(validation|test) (?:loss|results) at the end of training(?: for \w+ data)?", r"\1:"),
        (r" value:", ":"),
        (r"lm_loss_ppl", "lm loss PPL"),
    ],
    "OLMo-core": [(r"\[eval=[^,\]]*,step=", "[eval_step=")],
    "torchtune": [(r"#\|#\|Loss: ([^\s:]+):?", r"epoch # | step # | loss \1 |")],
    "LitGPT": [
        (r"loss train(?: \(curr\))?:", "loss:"),
        (r", (?:val|val_loss valid)(?: \(prev val iter\))?:", " | last val loss:"),
    ],
    "fairseq": [(r"\bgnorm\b", "grad_norm")],
}
COMPILED = [(re.compile(old), new) for pairs in REWRITINGS.values() for old, new in pairs]
# LitGPT repeats its latest validation loss in every line.
REPEATED = "last val loss"

# Patterns for the plain name of each usual metric. Where several names fit, the fullest counts.
HELD_OUT = "val|valid|validation|eval"
LOSS = r"(lm_|ce_|nll_)?loss|cross_?entropy_?loss"
USUAL = {
    "train_loss": rf"((reduced_)?train(ing)?_)?({LOSS})|loss_train",
    "val_loss": rf"({HELD_OUT})_({LOSS})",
    "val_bpb": rf"({HELD_OUT})_bpb",
    "lr": r"(optim_)?(lr|learning_rate)(_group_?0)?",
    "grad_norm": r"(optim_)?(total_)?(grad(ient)?_?)?norm",
    "tokens": r"(throughput_)?(total|consumed|num)_tokens|tokens(_seen)?",
}
