"""The horizon sweep: tuning and comparing pretraining runs over growing token budgets."""
