import pickle

import jax
import numpy as np
import pytest
from sklearn.gaussian_process import kernels as sklearn_kernels

from jaxbo import kernels
from jaxbo.gp.model import Model

# Each built-in kernel, with the scikit-learn kernel that it must equal at its starting values.
REFERENCE_KERNELS = [
    (kernels.RBF(0.3, 2), 2 * sklearn_kernels.RBF(0.3)),
    (kernels.Matern32(0.3, 2), 2 * sklearn_kernels.Matern(0.3, nu=1.5)),
    (kernels.Matern52(0.3, 2), 2 * sklearn_kernels.Matern(0.3, nu=2.5)),
    (kernels.Periodic(1.5, 2, period=0.7), 2 * sklearn_kernels.ExpSineSquared(1.5, 0.7)),
]


@pytest.mark.parametrize(("kernel", "reference"), REFERENCE_KERNELS, ids=lambda kernel: type(kernel).__name__)
def test_built_in_kernel_is_exported_and_equals_scikit_learn(float64, kernel, reference):
    model, points = Model(kernel, None, 1), np.linspace(0, 1, 6)[:, None]
    covariance = jax.jit(model.compute_covariance)(np.exp(model.build_prior().start), points, points)
    np.testing.assert_allclose(covariance, reference(points), rtol=1e-10)
    assert kernel.is_built_in
    assert type(kernel).__name__ in kernels.__all__


def test_subclass_of_built_in_kernel_is_user_code():
    class Subclass(kernels.RBF):
        pass

    assert not Subclass().is_built_in
    assert not kernels.Custom(np.dot).is_built_in


def test_composite_kernel_can_be_pickled():
    kernel = kernels.RBF() * kernels.Periodic(period=7) + kernels.Matern32()
    assert pickle.loads(pickle.dumps(kernel)) == kernel
