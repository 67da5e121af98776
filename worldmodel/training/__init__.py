"""The Lightning Trainer that all training runs under, and offline fitting of a world model."""
