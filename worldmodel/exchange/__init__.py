"""Policies and experience in other tools' formats."""
