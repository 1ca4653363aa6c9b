import importlib
import inspect

import pytest

SCENARIOS = ["batchnorm_eval", "batchnorm_backward_reduce", "conv_tbc_backward", "layernorm_backward", "avgpool3d"]


@pytest.mark.parametrize("name", SCENARIOS)
def test_a_scenario_takes_at_most_ten_lines_with_the_decorators(name):
    scenario = importlib.import_module(f"tests.scenarios.test_{name}")
    parts = [scenario.test_with_decorators, *filter(None, [getattr(scenario, "sums", None)])]
    assert sum(len(inspect.getsourcelines(part)[0]) for part in parts) <= 10
