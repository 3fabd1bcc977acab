"""Control flow, and the ops that only tracing and the passes emit."""
