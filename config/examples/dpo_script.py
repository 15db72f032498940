"""A plain DPO script, which knows nothing of Trunkline. docs/post-training.md sweeps it."""

import argparse

from datasets import load_dataset
from trl import DPOConfig, DPOTrainer

parser = argparse.ArgumentParser()
for name in ("model", "data", "out"):
    parser.add_argument(f"--{name}", required=True)
parser.add_argument("--beta", type=float, default=0.1)
parser.add_argument("--lr", type=float, default=1e-5)
parser.add_argument("--seed", type=int, default=42)
given = parser.parse_args()

config = DPOConfig(
    output_dir=given.out,
    beta=given.beta,
    learning_rate=given.lr,
    seed=given.seed,
    num_train_epochs=1,
    logging_steps=1,
    save_strategy="no",
    bf16=False,
)
pairs = load_dataset("json", data_files=given.data, split="train")
trainer = DPOTrainer(given.model, args=config, train_dataset=pairs)
trainer.train()
trainer.save_model()
trainer.save_state()
