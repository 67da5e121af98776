"""Exploring with no reward. The method is in `plan2explore.py`."""
