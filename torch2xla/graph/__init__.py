"""FX-to-FX passes over aten graphs. Nothing here knows JAX."""
