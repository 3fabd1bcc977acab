"""Run unmodified PyTorch models on XLA."""
