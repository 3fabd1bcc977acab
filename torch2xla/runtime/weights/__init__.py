"""Where each weight's current value is, and when it changed."""
