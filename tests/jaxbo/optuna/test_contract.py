"""The tests that Optuna ships for samplers, with the model in use from the third trial."""

import pytest
from optuna.testing import pytest_samplers

from jaxbo.optuna import JaxboSampler

pytestmark = pytest.mark.slow


class TestContract(
    pytest_samplers.BasicSamplerTestCase,
    pytest_samplers.RelativeSamplerTestCase,
    pytest_samplers.MultiObjectiveSamplerTestCase,
):
    @pytest.fixture
    def sampler(self):
        return lambda: JaxboSampler(seed=0, n_startup_trials=0)
