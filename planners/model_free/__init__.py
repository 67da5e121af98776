"""Explorers that learn from each transition as it comes, with no world model."""
