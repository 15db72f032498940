"""The small GRPO trainer whose memory an OOM trial measures."""
