"""Policies and episodes in other tools' formats."""
