"""Models as a JAX user would write them for a GPU, with none of torch2xla's code."""
