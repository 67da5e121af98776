"""Rewards, and computing them on stored episodes."""
