"""The pytest plugin's entry point. It is loaded into every project's runs, also those on an older pytest."""

import pluggy
import pytest

_NEEDED = {pytest: (8, 0), pluggy: (1, 3)}

if all(tuple(map(int, each.__version__.split(".")[:2])) >= version for each, version in _NEEDED.items()):
    pytest_plugins = ["npu_testkit._plugin.session"]
else:

    @pytest.fixture
    def npu_device() -> None:
        """Stands for the fixture of npu-testkit, whose plugin is off."""
        pytest.fail(f"The plugin of npu-testkit needs pytest 8 or newer, and this is {pytest.__version__}")

    @pytest.fixture
    def _npu_testkit_plugin(npu_device: None) -> None:
        """Requested by the functions under `@cases`."""
