"""Few-shot adaptation: collect a few episodes with the task policy, and fine-tune everything on them."""

import copy
import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from planners.agent import Agent
from tasks.batch import episode_seed
from tasks.environments import Environment
from tasks.episodes import Episode
from worldmodel.experiment.experience import Experience, encode
from worldmodel.experiment.progress import track
from worldmodel.experiment.rollouts import roll_out
from worldmodel.experiment.task_learner import TaskLearner
from worldmodel.model.learner import ModelLearner
from worldmodel.model.world import WorldModel
from worldmodel.replay.buffer import Batch, Replay
from worldmodel.runs.config import Config

_ROUNDS = 4
_NEW_SHARE = 0.5
"""Of what is trained on, the share that comes from the new episodes."""
_SEED_STREAM = 2


def fine_tune(
    model: WorldModel,
    learner: TaskLearner,
    explored: list[Episode],
    labels: list[np.ndarray],
    environment: Environment,
    config: Config,
    shots: int,
    keep: Callable[[Episode], np.ndarray],
) -> Experience:
    """Change `model` and `learner` in place. `keep` stores a new episode and returns its rewards [T, 1]."""
    slower = dataclasses.replace(config.train, learning_rate=config.train.learning_rate / 2)
    trainer = ModelLearner(copy.deepcopy(model).requires_grad_(True), slower)
    old, new = (
        Replay(config.collect.capacity, explored[0].spaces.observation_size, model.action_size, model.device)
        for _ in range(2)
    )
    for episode in explored:
        old.add_episode(episode)
    episodes, labels, done = list(explored), list(labels), 0

    for numbers in np.array_split(np.arange(shots), min(shots, _ROUNDS)):
        seeds = [episode_seed(config.seed, _SEED_STREAM, number) for number in numbers]
        agent = Agent(model, learner.policy)
        for episode in roll_out(agent, environment, config, seeds, "Collecting", explore=True).episodes:
            labels.append(keep(episode))
            episodes.append(episode)
            new.add_episode(episode)

        updates = config.adapt.shot_updates * len(numbers)
        for _ in track(range(updates), "Fine-tuning the model", updates):
            done += 1
            _learn(trainer, _mixed_batch(old, new, config), done)
        model.load_state_dict(trainer.average.state_dict())

        experience = encode(model, episodes, labels)
        is_new = experience.episode >= len(explored)
        weights = (
            experience.weights(config.adapt.rewarded_starts) * (1 - _NEW_SHARE) + is_new / is_new.sum() * _NEW_SHARE
        )
        learner.reward.calibrate(experience.rewards, bool(experience.terminal.any()))
        learner.fit_reward(experience, weights, updates)
        learner.fit_policy(experience, weights, updates)
    return experience


def _mixed_batch(old: Replay, new: Replay, config: Config) -> Batch:
    size, length = config.train.batch, config.train.length
    fresh = round(size * _NEW_SHARE)
    pairs = zip(old.sample(size - fresh, length), new.sample(fresh, length), strict=True)
    return Batch(*(torch.cat(pair, 1) for pair in pairs))


def _learn(trainer: ModelLearner, batch: Batch, updates: int) -> None:
    trainer.learn_ensemble(trainer.learn_model(batch)[0])
    trainer.update_average()
    trainer.optimiser.refresh(updates)
    trainer.ensemble_optimiser.refresh(updates)
