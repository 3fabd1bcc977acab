"""Graph to graph. Nothing here knows JAX or holds a live tensor."""
