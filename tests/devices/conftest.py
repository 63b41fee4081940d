import pytest

from tests.support.emulator import emulated_neon
from vlm.devices.cpu.library import Library, compiled_versions


@pytest.fixture(scope="session", params=[*compiled_versions(), pytest.param("emulated neon", marks=pytest.mark.neon)])
def library(request, tmp_path_factory):
    if request.param == "emulated neon":
        with emulated_neon(tmp_path_factory.mktemp("neon")) as emulated:
            yield emulated
    else:
        yield Library(request.param)
