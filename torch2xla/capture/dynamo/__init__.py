"""Dynamo, as `wrap`, `generate`, `train_step` and `explain` drive it."""
