"""Adapting a model to its new tokens."""
