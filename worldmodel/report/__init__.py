"""Figures, videos and the HTML page, from plain data."""
