"""Environments, episodes, rewards and relabelling. Imports neither torch nor the rest of the project."""
