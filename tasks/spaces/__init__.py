"""Gymnasium's spaces as flat vectors, and as plain data."""
