"""Every way from torch code to a captured graph."""
