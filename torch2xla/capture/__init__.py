"""Once for a model: every way from torch code to a captured graph."""
