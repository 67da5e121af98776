<!-- A planar arm with three position servos, and a puck that slides on the table. Lengths are in metres. -->
<mujoco model="arm">
  <compiler angle="radian"/>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <position kp="20" forcerange="-4 4"/>
    <default class="link">
      <joint axis="0 0 1" damping="1" armature="0.02"/>
      <geom type="capsule" size="0.02" contype="2" conaffinity="0" rgba="0.25 0.4 0.75 1"/>
    </default>
  </default>
  <worldbody>
    <light pos="0 0 2"/>
    <camera name="above" pos="0.2 0 1.3"/>
    <geom name="table" type="plane" size="1 1 0.1" friction="0.4" rgba="0.85 0.85 0.8 1"/>
    <body name="upper_arm" childclass="link" pos="0 0 0.03">
      <joint name="shoulder" range="-1.5 1.5"/>
      <geom fromto="0 0 0 0.2 0 0"/>
      <body name="forearm" pos="0.2 0 0">
        <joint name="elbow" range="-2.2 2.2"/>
        <geom fromto="0 0 0 0.17 0 0"/>
        <body name="hand" pos="0.17 0 0">
          <joint name="wrist" range="-2.2 2.2"/>
          <geom fromto="0 0 0 0.12 0 0"/>
          <site name="tip" pos="0.12 0 0" size="0.01"/>
        </body>
      </body>
    </body>
    <body name="puck" pos="0.33 0.05 0.03">
      <freejoint/>
      <geom type="box" size="0.035 0.035 0.03" mass="0.2" conaffinity="3" friction="0.4" rgba="0.85 0.3 0.2 1"/>
    </body>
  </worldbody>
  <actuator>
    <position joint="shoulder"/>
    <position joint="elbow"/>
    <position joint="wrist"/>
  </actuator>
  <sensor>
    <framepos name="tip" objtype="site" objname="tip"/>
  </sensor>
  <keyframe>
    <key qpos="-1 1 0.6  0.33 0.05 0.03 1 0 0 0" ctrl="-1 1 0.6"/>
  </keyframe>
</mujoco>
