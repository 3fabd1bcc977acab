"""Native kernels for one CPU device. Each is a quicker way to a result that a converter defines."""
