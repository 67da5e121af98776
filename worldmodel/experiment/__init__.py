"""Exploring, adapting, evaluating and tracking."""
