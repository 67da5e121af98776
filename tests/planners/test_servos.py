"""Finding an arm's position servos, and acting through them."""

import numpy as np
import pytest
import torch

import worldmodel as wm
from planners.random_actions import RandomPolicy
from planners.servos import ServoAim, SlowServos
from tasks.envs import registry
from tasks.spaces.observations import Spaces
from tests.conftest import ARM
from worldmodel.core.world_model import ModelSettings, WorldModel
from worldmodel.exploration.probe import probe

ROBOT = """<mujoco><compiler angle="radian"/><worldbody>
<body>{base}<geom size="0.1"/><body pos="0.3 0 0"><geom size="0.1"/>
  <joint name="a" axis="1 0 0"/><joint name="b" axis="0 1 0"/><joint name="c" axis="0 0 1" actuatorfrcrange="-1 1"/>
</body></body></worldbody><actuator>
<motor joint="a" ctrlrange="-1 1"/>
<position joint="c" kp="10" gear="2" ctrlrange="0 4"/>
<position joint="b" kp="10" ctrlrange="-2 2"/>
</actuator>{key}</mujoco>"""


def spaces_of(tmp_path, base="", key='<keyframe><key qpos="0 1 0.5"/></keyframe>'):
    (file := tmp_path / "robot.xml").write_text(ROBOT.format(base=base, key=key))
    return probe(registry.resolve(str(file), {"start_noise": 0})).spaces


@pytest.fixture
def model(tmp_path):
    return WorldModel(spaces_of(tmp_path), ModelSettings())


def test_the_servos_by_hand(tmp_path):
    """With a gear of 2, a control of 1 holds joint c at 0.5. Its force of ½ needs 0.05 more, in a half range of 2."""
    spaces = spaces_of(tmp_path)
    assert np.array(spaces.servos) == pytest.approx(np.array([[1, 2, 1, -1, -0.5, 0.025], [2, 1, 0.5, 0, 0.5, 2]]))
    assert Spaces.from_description(spaces.describe()).servos == spaces.servos


def test_legs_are_no_arm(tmp_path):
    assert spaces_of(tmp_path, base="<freejoint/>", key="").servos == []


def test_only_a_weak_servo_is_aimed_from_its_joint(model):
    latent = model.start(torch.tensor([[0, 1, 0.7, 0, 0, 0]] * 2))
    aimed = ServoAim.of(model, least_reach=0.1)(latent, torch.tensor([[0.3, 0, 0.4], [-1, -1, -1]]))
    assert aimed.detach().numpy() == pytest.approx(np.array([[0.3, -0.3, 0.4], [-1, -0.4, -1]]), abs=1e-5)
    assert ServoAim.of(model, least_reach=0) is None


def test_at_a_joints_limit_every_value_still_moves_the_target(model):
    latent = model.start(torch.tensor([[0, 0, 2.0, 0, 0, 0]] * 3))
    aimed = ServoAim.of(model, least_reach=0.1)(latent, torch.tensor([[-1.0], [0.5], [1]]).expand(3, 3))
    assert aimed[:, 1].tolist() == pytest.approx([0.9, 0.975, 1], abs=1e-5)


def test_an_episode_keeps_its_speed_limit_from_the_first_pose_on(model):
    explorer = SlowServos(RandomPolicy(model), model.spaces.servos, slowest=0.02)
    latent = torch.zeros(400, model.latent_size)
    state, actions = explorer.initial_state(latent), [torch.tensor([0, -0.5, 0.5]).expand(400, 3)]
    for _ in range(30):
        action, state = explorer.act(latent, state, explore=True)
        actions.append(action)
    fastest = torch.stack(actions).diff(dim=0).abs().amax(0)
    assert fastest[:, 0].min() > 0.5  # the motor
    # A limit of 0.02 · 100^(u²) is below 0.02 · 100^¼ for half of all u.
    assert fastest[:, 1:].amax(1).median().item() == pytest.approx(0.063, rel=0.25)
    assert fastest[:, 1:].amax(1).aminmax() == pytest.approx((0.02, 1.7), rel=0.2)
    assert torch.stack(actions).abs().max() <= 1 + 1e-6


@pytest.mark.parametrize(
    ("env", "setting", "cause"),
    [
        ("dmc/cartpole", {"collect.slowest_servo": 0.1}, "no model file of an arm"),
        (ARM, {"model.recurrent": 8}, "unless model.state is latent"),
    ],
)
def test_a_setting_for_another_kind_of_robot_is_refused(env, setting, cause, tmp_path):
    with pytest.raises(wm.UserError, match=cause):
        wm.explore(env, out=tmp_path / "run", preset="tiny", **setting)
