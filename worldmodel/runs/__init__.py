"""The run folder: its settings, checkpoints and adaptations."""
