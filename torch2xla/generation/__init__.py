"""Hugging Face `generate` on XLA. Only `cache_arrays` can be imported without transformers."""
