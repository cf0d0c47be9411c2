import numpy as np
import pytest
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel

from jaxbo.gp.inference import Data
from jaxbo.gp.kernels import Matern52
from jaxbo.gp.model import Model


@pytest.fixture
def data():
    """Thirty observed rows, four only visited, and padding that must not affect any result."""
    generator = np.random.default_rng(0)
    points, rows = generator.random((40, 3)), np.arange(40)
    values = np.sin(5 * points[:, 0]) + points[:, 1] ** 2 + 0.1 * generator.normal(size=40)
    return Data(points, values * (rows < 30), rows < 30, rows < 34)


@pytest.fixture
def model():
    return Model(Matern52(), None, 3)


@pytest.fixture
def log_values():
    return np.log([0.3, 0.8, 2.0, 1.5, 0.02])


@pytest.fixture
def sklearn_kernel():
    """The kernel of `log_values`, in the same order."""
    return Matern([0.3, 0.8, 2.0], nu=2.5) * ConstantKernel(1.5) + WhiteKernel(0.02)
