"""Measuring policies, explorers and world models."""
