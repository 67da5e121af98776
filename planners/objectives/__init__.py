"""What planners maximise."""
