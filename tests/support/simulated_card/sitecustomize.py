"""On PYTHONPATH, this gives every process the simulated card, so that `make gpu-report` can be rehearsed."""

import os
from pathlib import Path

import pytest

from tests.support.simulated import Recording, SimulatedCuda, simulate

simulate(patches := pytest.MonkeyPatch())
patches.setattr("vlm.devices.checks.trials._LONG", 80)
patches.setattr("vlm.devices.checks.trials._MANY", 2)
patches.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 8)
patches.setattr(SimulatedCuda, "count", classmethod(lambda _: 2))
patches.setattr(SimulatedCuda, "collectives", "gloo")


def noted(recording, replay=Recording.replay):
    with Path(os.environ["SIMULATED_REPLAYS"]).open("a") as file:
        print(os.getpid(), file=file)
    replay(recording)


if "SIMULATED_REPLAYS" in os.environ:
    patches.setattr(Recording, "replay", noted)
