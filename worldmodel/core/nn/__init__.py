"""Layers, distributions, the optimiser, compilation and graph capture.

One legend of tensor shapes serves the whole project:

    T  time in a replayed sequence      B  sequences in a batch
    H  imagination horizon              N  imagined starts, or any rows
    M  members: networks of one shape that are computed together (ensemble predictors, or one per reward)
    O  flat observation: V values and P pixels   A  flat action
    E  embedding   Z  stochastic state   F  latent state: h, then z   G  context, such as a goal
"""
