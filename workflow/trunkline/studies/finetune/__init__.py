"""A single fine-tune, without a partner."""
