"""Ops that read or write part of a tensor."""
