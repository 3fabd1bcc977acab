"""On every call: picks a program, passes tensors across and runs it, or leaves it to PyTorch."""
