"""For each bonus, the property that defines it."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

from planners.objectives.base import Sizes, Transitions
from planners.objectives.bonus import Bonus
from planners.objectives.counts import Count, PseudoCount, SimHash, pseudo_count
from planners.objectives.disagreement import Disagreement, DisagreementSettings, FeatureDisagreement
from planners.objectives.features import Features
from planners.objectives.icm import Icm
from planners.objectives.prediction import LearningProgress, PredictionError
from planners.objectives.reachability import Reachability
from planners.objectives.rnd import Rnd
from tasks.spaces.observations import Spaces


def arriving(states):
    states = torch.as_tensor(states, dtype=torch.float32)
    return Transitions(states, torch.zeros(len(states), 1), states)


def watch(objective, transitions, times=1):
    for _ in range(times):
        objective.watch(transitions, torch.zeros(len(transitions.state)))


def train(objective, draw, updates):
    """The mean score of each batch before it was learned from."""
    bonus, scores = Bonus(objective, torch.device("cpu")), []
    for _ in range(updates):
        scores.append(bonus.learn(draw())[1]["bonus/mean"].item())
    return np.array(scores)


def world(screen):
    """A position that the action moves, and four values of a screen."""

    def draw():
        state, action = torch.randn(128, 5), torch.randn(128, 1).sign()
        return Transitions(state, action, torch.cat([state[:, :1] + action, screen(state[:, 1:], action)], 1))

    return draw


FAN = world(lambda screen, action: screen.roll(1, 1))
TV = world(lambda screen, action: torch.randn_like(screen))


def test_counts_fall_as_one_over_the_root_of_the_visits_to_a_state_and_action():
    count, seen = Count(Sizes(1, 1)), arriving([[1]])
    watch(count, seen, 3)
    others = [arriving([[2]]), seen._replace(action=seen.action + 1)]
    assert [count.score(each).item() for each in (seen, *others)] == [0.5, 1, 1]


def test_near_states_share_a_hash_code():
    simhash, states = SimHash(Sizes(6, 1)), torch.randn(50, 6)
    watch(simhash, arriving(states), 8)
    assert simhash.score(arriving(states + 0.002 * torch.randn(50, 6))).median() == pytest.approx(1 / 3)
    assert simhash.score(arriving(torch.randn(50, 6))).median() == 1


def test_an_empirical_density_gives_the_true_count():
    assert pseudo_count(*torch.tensor([3 / 10, 4 / 11]).log()).item() == pytest.approx(3, rel=1e-4)
    objective = PseudoCount(Sizes(1, 1))
    watch(objective, arriving([[-1]] * 25 + [[1]] * 4))
    assert objective.score(arriving([[-1], [1]])).tolist() == pytest.approx([1 / 5, 1 / 2], rel=0.01)


def test_an_underfitted_density_gives_all_one_bonus_and_a_pictures_model_does_not():
    seen, unseen = [[1, 1], [-1, -1]], [[1, -1], [-1, 1]]
    scores = []
    for pixels in (0, 2):  # as a vector, the two values are taken to be independent
        objective = PseudoCount(Sizes(2, 1, pixels))
        watch(objective, arriving(seen), 50)
        scores.append(objective.score(arriving(seen + unseen)))
    assert scores[0].min() == scores[0].max()
    assert scores[1][2:].min() > 10 * scores[1][:2].max()


def test_prediction_error_tires_of_a_fan_and_never_of_a_tv_where_disagreement_does():
    fan, tv = (train(PredictionError(Sizes(5, 1)), draw, 250) for draw in (FAN, TV))
    assert fan[-20:].mean() < 0.03 * fan[0]
    assert tv[-20:].mean() > 0.75  # four fifths of the values are unit noise
    spread = train(FeatureDisagreement(Sizes(5, 1)), TV, 250)
    assert spread[-20:].mean() < 0.35 * spread[0]


@pytest.mark.parametrize(
    ("continuous", "settings", "expected"),
    [(1, {}, [8, 0.75]), (0, {}, [4, 1.5]), (1, {"measure": "variance", "noise_power": 0}, [8, 18])],
)
def test_disagreement_is_the_spread_over_the_expected_noise_or_with_discrete_actions_its_root(
    continuous, settings, expected
):
    model = SimpleNamespace(latent_size=2, action_size=1, actions=SimpleNamespace(continuous=continuous))
    model.ensemble = SimpleNamespace(forward=lambda state, action: torch.stack([state[:, :1], -state[:, :1]]))
    model.dynamics = SimpleNamespace(expected_noise=lambda state: state[:, 1])
    objective = Disagreement(model, DisagreementSettings(**settings))
    assert objective.score(arriving([[2, 0.25], [3, 4]])).tolist() == expected


def test_icm_ignores_noise_unless_the_agent_has_the_remote():
    def remote():
        still, action = torch.zeros(128, 5), torch.randn(128, 1).sign()
        return Transitions(still, action, torch.randn(128, 5) * (action > 0))

    icm = Icm(Sizes(5, 1))
    train(icm, TV, 600)
    state = torch.randn(256, 5)
    moved, flickered = (
        icm.features(state + torch.tensor(step)) - icm.features(state) for step in ([1, 0, 0, 0, 0], [0, 1, 0, 0, 0])
    )
    assert flickered.norm() < 0.35 * moved.norm()

    icm, pressed = Icm(Sizes(5, 1)), (batch := remote()).action[:, 0] > 0
    train(icm, remote, 250)
    assert icm.score(batch)[pressed].mean() > 10 * icm.score(batch)[~pressed].mean()


def test_rnd_decays_on_seen_states_and_stays_high_on_new_ones():
    rnd = Rnd(Sizes(4, 1))
    scores = train(rnd, lambda: arriving(0.3 * torch.randn(128, 4) - 1), 200)
    assert scores[-1] < 0.02 * scores[0]
    assert rnd.score(arriving(0.3 * torch.randn(128, 4) + 1)).mean() > 20 * scores[-1]


def test_learning_progress_pays_for_learning_but_not_for_noise_mastery_or_relearning():
    progress = LearningProgress(Sizes(5, 1))
    scores = train(progress, FAN, 500)
    peak = scores.max()
    assert peak > 0.2
    assert abs(scores[-20:].mean()) < 0.02 * peak
    assert abs(train(LearningProgress(Sizes(5, 1)), TV, 400)[-50:].mean()) < 0.02 * peak
    torch.nn.init.zeros_(progress.model.output.weight)
    assert train(progress, FAN, 200).max() < 0.02 * peak


def test_reachability_pays_for_far_states_and_a_tv_with_few_channels_stops_paying():
    objective, indices = Reachability(Sizes(2, 1)), torch.linspace(-2, 2, 100)
    walk = arriving(torch.stack([indices, 0 * indices], 1))

    def episode(states):
        scores = []
        for step, state in enumerate(states):
            scores.append(objective.score(arriving(state[None])).item())
            objective.watch(arriving(state[None]), torch.tensor([step == 0]))
        return np.array(scores[1:])

    episode(walk.state)
    train(objective, lambda: walk, 250)
    assert (episode(walk.state) > 0.5).sum() >= 6
    channels = episode(walk.state[[0, 45, 90] * 10])
    assert channels[:2].min() > 0.8 > 0.2 > channels[2:].max()
    assert episode(walk.state[[0, 45]])[0] > 0.8  # a new episode has forgotten them


def test_features_keep_their_scale_once_settled_and_make_pictures_small():
    features = Features(Spaces(Box(0, 255, (32, 48, 3), np.uint8), Discrete(2)))
    image = 255 * torch.rand(1, 32 * 48 * 3)
    features.normaliser.count += 499
    features.track(image)
    settled = features(image)
    features.track(0 * image)
    assert settled.shape == (1, 256)
    assert torch.equal(features(image), settled)
