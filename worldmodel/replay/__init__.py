"""Episodes on disk, and sequences sampled on the training device."""
