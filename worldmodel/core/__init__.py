"""The world model, its replay buffer and the networks under them: all of `worldmodel` that `planners` may import."""
