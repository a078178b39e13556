"""Planners for each kind of model: differentiable, symbolic, a fast simulator, and a resettable one."""
