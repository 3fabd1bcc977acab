"""Attention, in each form that torch traces it."""
