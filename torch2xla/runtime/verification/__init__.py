"""verify=True: XLA against PyTorch, op by op."""
