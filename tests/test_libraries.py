"""Protocols recognise what Python's own test would."""

import importlib
import pkgutil
from typing import Protocol

import sympy

import symlmg as sl
from symlmg.libraries import Duck


def test_every_protocol_agrees_with_the_standard_test():
    modules = [importlib.import_module(found.name) for found in pkgutil.walk_packages(sl.__path__, "symlmg.")]
    protocols = {item for module in modules for item in vars(module).values() if isinstance(item, Duck)}
    system, x = sl.LinearSystem(1, 1, noise=1, C=1, sensor_noise=1), sympy.Symbol("x")
    solution = sl.lqg(system, 1, 1, sl.AverageCost())
    values = [None, 1, x, system, solution, solution.controller, sl.gaussian(0, cov=1), sl.GaussianPolicy(1)]
    values += [sl.NonlinearSystem([x], [x], []), sl.FiniteSystem([[[1]]])]
    assert len(protocols) > 20
    for protocol in protocols:
        for value in values:
            assert isinstance(value, protocol) == type(Protocol).__instancecheck__(protocol, value), (protocol, value)
