"""Robots as their files really come: URDF, and actuators with no range."""

import numpy as np
import pytest

import worldmodel as wm
from tasks.coverage import Grid
from tasks.envs import registry
from tasks.physics.simulator import simulator_of
from tests.conftest import ARM
from worldmodel.exploration.probe import probe

LINK = """<link name="{}"><inertial><origin xyz="0.1 0 0"/><mass value="0.5"/>
<inertia ixx="1e-3" iyy="2e-3" izz="2e-3" ixy="0" ixz="0" iyz="0"/></inertial></link>"""
URDF = f"""<robot name="crane"><link name="base"/>{"".join(map(LINK.format, "abc"))}
<joint name="lift" type="revolute"><parent link="base"/><child link="a"/><axis xyz="0 1 0"/>
  <limit lower="-1" upper="0.5" effort="20" velocity="3"/></joint>
<joint name="reach" type="prismatic"><parent link="a"/><child link="b"/><axis xyz="1 0 0"/>
  <limit lower="0" upper="0.3" effort="50" velocity="1"/></joint>
<joint name="drill" type="continuous"><parent link="b"/><child link="c"/><axis xyz="1 0 0"/></joint></robot>"""
JOINT = """<mujoco><compiler angle="degree"/><worldbody><body><joint name="j" {}/><geom size="0.1"/></body></worldbody>
<actuator>{}</actuator></mujoco>"""


def test_a_urdf_gets_servos_that_follow_positions_and_speeds(tmp_path):
    (file := tmp_path / "crane.urdf").write_text(URDF)
    env = wm.make_env(str(file))
    assert (env.action_space.low.tolist(), env.action_space.high.tolist()) == ([-1, 0, -10], [0.5, 0.3, 10])
    env.reset(seed=0)
    for _ in range(100):
        seen = env.step(np.array([-0.6, 0.2, 5]))[0]
    assert seen["qpos"][:2] == pytest.approx([-0.6, 0.2], abs=0.05)
    assert seen["qvel"] == pytest.approx([0, 0, 5], abs=0.05)


def test_a_ros_package_finds_its_meshes_and_its_base_jams_no_joint(tmp_path):
    for folder in ("urdf", "meshes"):
        (tmp_path / folder).mkdir()
    (tmp_path / "meshes/part.obj").write_text(
        "v 0 0 0\nv .3 0 0\nv 0 .3 0\nv 0 0 .3\nf 1 3 2\nf 1 2 4\nf 1 4 3\nf 2 3 4\n"
    )
    shape = '<collision><geometry><mesh filename="package://crane/meshes/part.obj"/></geometry></collision>'
    text = URDF.replace('"base"/>', f'"base">{shape}</link>', 1).replace('<link name="a">', f'<link name="a">{shape}')
    (file := tmp_path / "urdf/crane.urdf").write_text(text)
    env = wm.make_env(str(file))
    env.reset(seed=0)
    assert [env.step(np.array([0.2, 0, 0]))[0] for _ in range(50)][-1]["qpos"][0] == pytest.approx(0.2, abs=0.01)


@pytest.mark.parametrize(
    ("joint", "actuator", "bounds"),
    [
        ('range="-90 45"', '<position joint="j" kp="5"/>', [-np.pi / 2, np.pi / 4]),
        ('range="-90 45"', '<position joint="j" gear="-2"/>', [-np.pi / 2, np.pi]),
        ("", '<motor joint="j" forcerange="-3 3"/>', [-3, 3]),
        ('actuatorfrcrange="-8 8"', '<motor joint="j" gear="4"/>', [-2, 2]),
        ('range="-90 45"', '<motor joint="j"/>', None),
        ('range="-90 45"', '<velocity joint="j"/>', None),
        ("", '<position joint="j"/>', None),
    ],
)
def test_a_missing_ctrlrange_is_filled_in_only_where_the_file_says_what_is_meant(tmp_path, joint, actuator, bounds):
    (file := tmp_path / "joint.xml").write_text(JOINT.format(joint, actuator))
    if bounds is None:
        with pytest.raises(wm.UserError, match="no ctrlrange"):
            wm.make_env(str(file))
    else:
        space = wm.make_env(str(file)).action_space
        assert [space.low[0], space.high[0]] == pytest.approx(bounds)


def test_values_go_by_the_names_of_joints_bodies_and_sensors():
    spaces = probe(registry.resolve(ARM)).spaces
    seen = spaces.unflatten(np.arange(22.0))
    assert list(seen) == ["qpos", "qvel", "sensors"]
    assert [seen[key].tolist() for key in ("qpos/elbow", "qvel/puck", "sensors/tip")] == [
        [1],
        [*range(13, 19)],
        [19, 20, 21],
    ]
    assert (spaces.name_of(2), spaces.name_of(4)) == ("observation['qpos/wrist']", "observation['qpos/puck'][1]")
    with pytest.raises(KeyError, match="qpos/shoulder"):
        seen["qpos/knee"]


def test_coverage_counts_where_an_object_went_and_not_where_a_body_walked():
    def cells(name, index):
        env = wm.make_env(name)
        env.reset(seed=0)
        grid, found = Grid(registry.spaces_of(env), simulator := simulator_of(env)), set()
        for place in (0, 0.4, 0.8):
            simulator.data.qpos[index] = place
            found.add(grid.cell(None))
        return len(found)

    assert (cells(ARM, 3), cells(ARM, 4), cells("dmc/quadruped", 0)) == (3, 3, 1)
