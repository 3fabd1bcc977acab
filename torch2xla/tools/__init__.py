"""The command line, and the functions that look into a model or prepare it."""
