"""Once for a program: from a captured graph to what XLA has compiled."""
