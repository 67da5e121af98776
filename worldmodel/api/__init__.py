"""What users call and hold: `explore`, `Run` and `Policy`."""
