"""One key, and the folder on disk."""
