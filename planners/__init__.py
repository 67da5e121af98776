"""What chooses actions: the actor-critic trained in imagination, MPC and the random baseline."""
