"""Extending a BPE tokenizer. Nothing here imports JAX."""
