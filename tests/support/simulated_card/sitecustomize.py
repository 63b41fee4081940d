"""On PYTHONPATH, this gives every process the simulated card, so that `make gpu-report` can be rehearsed."""

import pytest

from tests.support.simulated import simulate

simulate(patches := pytest.MonkeyPatch())
patches.setattr("vlm.devices.checks.trials._LONG", 80)
patches.setattr("vlm.devices.checks.trials._MANY", 2)
patches.setattr("vlm.devices.cuda.attention._BUSY_PROGRAMS", 8)
