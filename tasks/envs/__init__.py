"""Making, stepping and recording environments."""
