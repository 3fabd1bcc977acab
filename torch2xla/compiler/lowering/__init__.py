"""From a captured graph to a pure JAX function. Nothing here holds a user's tensors."""
