"""Helpers that know nothing of weight averaging."""
