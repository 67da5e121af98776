"""From an explored run and a reward to a policy."""
