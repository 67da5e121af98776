"""Watching, restoring and rendering a MuJoCo simulation."""
