"""The captured graph: aten ops, with typed facts. It knows neither JAX nor live tensors."""
