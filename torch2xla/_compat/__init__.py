"""Private names of torch, JAX and transformers, and the differences between their versions."""
