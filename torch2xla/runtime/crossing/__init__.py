"""How tensors become arrays, and arrays tensors."""
