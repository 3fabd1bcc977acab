"""Ops over the windows or pixels of an image, a clip or a signal."""
