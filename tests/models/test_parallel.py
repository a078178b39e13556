"""Sweeps on a cluster, and their progress."""

import io
import os
import sys
from functools import partial

import distributed
import numpy as np
import pytest

import symlmg as sl
from symlmg import progress

from ..codegen.test_threads import rollouts
from ..helpers import close


def noisy_gain(marker, r, rng):
    """Kills its process the first time that it meets the value 3."""
    if marker and r == 3 and not marker.exists():
        marker.touch()
        os._exit(1)
    return sl.dare(1, 1, 1, r).K.item() + rng.normal()


def test_a_dask_cluster_with_a_dying_worker(tmp_path):
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "local_directory": tmp_path,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        found = sl.sweep(partial(noisy_gain, tmp_path / "died"), range(1, 9), rng=1, executor=client.get_executor())
        np.testing.assert_array_equal(rollouts(client.get_executor()), rollouts())
        assert len(set(sl.sweep(os.urandom, [8, 8, 8], executor=client.get_executor()))) == 3
        assert sl.sweep(len, [(abs, -1)], executor=client.get_executor()) == [2]
    assert (tmp_path / "died").exists()
    close(found, sl.sweep(partial(noisy_gain, None), range(1, 9), rng=1), 1e-14)


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream", "quiet_seconds", "shown"), [(Terminal, -1, True), (io.StringIO, -1, False), (Terminal, 1e9, False)]
)
def test_only_long_work_on_a_terminal_shows_progress(stream, quiet_seconds, shown, monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", quiet_seconds)
    monkeypatch.setattr(sys, "stderr", stream())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    assert sl.sweep(abs, range(-5, 0)) == [5, 4, 3, 2, 1]
    assert ("1/5" in sys.stderr.getvalue()) if shown else not sys.stderr.getvalue()
