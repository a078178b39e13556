"""What a Markov chain costs after the step where runs of it are cut."""

from typing import Any

import numpy as np

from symlmg.fields import Array
from symlmg.tabular.factored import restricted
from symlmg.tabular.graphs import recurrent_classes
from symlmg.tabular.linear_equations import solve_chain, solve_until_exit


def long_run_costs(chain: Any, cost: Array, discount: float) -> Array:
    """From each state, the discounted sum of the costs; or with no discount, their average over all time."""
    if discount < 1:
        return solve_chain(chain, cost, discount)[0]
    labels, closed = recurrent_classes(chain)
    averages = cost.copy()
    for label in closed[np.bincount(labels)[closed] > 1]:
        members = np.flatnonzero(labels == label)
        averages[members] = solve_chain(restricted(chain, members), cost[members], 1)[1]
    if len(closed) == 1:
        return np.full(len(cost), averages[labels == closed[0]][0])
    return solve_until_exit(chain, np.zeros(len(cost)), np.isin(labels, closed), averages)
