"""Hugging Face `generate` on XLA. Only `arrays` can be imported without transformers."""
