"""A controller that meets a flat face head-on looks for a way round it."""

import subprocess

import numpy as np
import pytest
import sympy

import symlmg as sl

from ...exporting.targets import STRICT
from ...helpers import close

x, y, heading, speed, push, turn = sympy.symbols("x y heading speed push turn")
RATE = [speed * sympy.cos(heading), speed * sympy.sin(heading), turn, push]
CAR = sl.NonlinearSystem.from_continuous(
    RATE, [x, y, heading, speed], [push, turn], 0.1, method="euler", noise=[0.002, 0.002, 0.02, 0.02]
)
MISS = (x - 3) ** 2 + y**2 + speed**2 / 5
MAIN = """
#include <stdio.h>
#include "pilot.h"
static pilot_state state;
int main(void) {
    double x[4] = {-3, 0, 0, 0.5}, u[2];
    pilot_init(&state);
    pilot_step(&state, x, u);
    return printf("%.12g %.12g", u[0], u[1]) < 0;
}
"""


@pytest.mark.parametrize(("half_width", "passes"), [(0.5, True), (90, False)])
def test_a_box_is_passed_and_a_sealed_wall_is_not(half_width, passes):
    box = sl.box([-0.5, -half_width], [0.5, half_width], on=[0, 1], dim=4)
    options = {"R": np.eye(2) / 5, "limits": (-3, 3), "avoid": [box], "risk": 0.001}
    controller = sl.mpc(CAR, MISS / 2, sl.FiniteHorizon(30, final=10 * MISS), **options)
    states = sl.simulate(CAR, controller, [-3, 0, 0, 0.5], 70, rollouts=4, rng=0).states
    assert ((states[-1, :, 0] > 2.5) == passes).all() and not box(states).any()
    controller([-1, 0, 0, 0])
    assert controller.last.iterations <= 100


def test_exported_c_takes_the_same_way(tmp_path):
    box = sl.box([-0.5, -0.4], [0.5, 0.6], on=[0, 1], dim=4)
    options = {"R": np.eye(2) / 5, "limits": (-3, 3), "avoid": [box], "risk": 0.001}
    controller = sl.mpc(CAR, MISS / 2, sl.FiniteHorizon(30, final=10 * MISS), **options)
    u = controller([-3, 0, 0, 0.5])
    assert controller.last.states[-1, 0] > 1
    source, _ = sl.export(controller, tmp_path / "pilot.c").files
    (tmp_path / "main.c").write_text(MAIN)
    subprocess.run(["gcc", *STRICT, source, tmp_path / "main.c", "-o", tmp_path / "run", "-lm"], check=True)
    close([*map(float, subprocess.check_output(tmp_path / "run").split())], u, 1e-6)
