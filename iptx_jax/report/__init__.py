"""Verdicts, charts and pages, made from results alone."""
