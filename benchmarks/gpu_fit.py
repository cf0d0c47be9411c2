"""`jaxbo.GP().fit` beside GPyTorch on the same device: time, peak memory and test error.

Each library runs in a new process with no compilation cache. A timed call fits the model and predicts the
mean and the variance of 2,000 test rows. The first call includes compilation and the start of the device, but
not imports. Both libraries fit a constant mean, a Matérn 5/2 kernel with a lengthscale for each input, and
the noise. GPyTorch trains until its loss stops improving.

The defaults of `jaxbo.GP` were tuned on `friedman`, and not on `kinematics` or `photograph`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from benchmarks.launching import call_in_process
from benchmarks.table import format_duration, print_table
from benchmarks.timing import time_once

TEST_ROW_COUNT = 2_000
HEADER = ["Data", "Rows", "Model", "First", "Warm", "Host memory", "GPU memory", "RMSE", "Log density"]

# The predictive mean of each test row, and its variance with the noise included.
Moments = tuple[np.ndarray, np.ndarray]
# Inputs, noisy outputs, and the outputs that the RMSE is measured against: noise-free ones where known.
Dataset = tuple[np.ndarray, np.ndarray, np.ndarray]


class PeerSettings(NamedTuple):
    """One way to train GPyTorch. With no inducing points the model is exact."""

    dtype: str
    optimizer: str
    inducing_count: int = 0
    uses_cholesky: bool = True


PEERS = {
    "cholesky": PeerSettings("float64", "lbfgs"),
    "cg": PeerSettings("float32", "adam", uses_cholesky=False),
    "sgpr-512": PeerSettings("float64", "lbfgs", 512),
    "sgpr-1024": PeerSettings("float64", "lbfgs", 1024),
    "sgpr-adam": PeerSettings("float32", "adam", 512),
}
DEFAULT_PEERS = {10_000: "cholesky", 100_000: "sgpr-512"}
MAX_ITERATIONS = 1_000
# Training stops when this many iterations together gain less than `LOSS_TOLERANCE` nats per row.
STOPPING_WINDOWS = {"lbfgs": 5, "adam": 10}
LOSS_TOLERANCE = 1e-3


def make_friedman(row_count: int, generator: np.random.Generator) -> Dataset:
    """A variant of Friedman's smooth function of 7 inputs, one of them irrelevant."""
    x = generator.random((row_count, 7))
    truth = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    truth += 10 * x[:, 3] + 5 * x[:, 4] * x[:, 5]
    return x, truth + generator.normal(0, 0.5, row_count), truth


def make_kinematics(row_count: int, generator: np.random.Generator) -> Dataset:
    """The distance from a target to the end of a planar arm, as a function of its 8 joint angles."""
    angles = generator.uniform(-np.pi / 3, np.pi / 3, (row_count, 8))
    truth = abs(np.exp(1j * np.cumsum(angles, axis=1)) @ np.linspace(1.0, 0.3, 8) - (2 + 1j))
    return angles, truth + generator.normal(0, 0.05, row_count), truth


def load_photograph(row_count: int, generator: np.random.Generator) -> Dataset:
    """The brightness of random pixels of scikit-learn's sample photograph, as a function of position."""
    from sklearn.datasets import load_sample_image

    brightness = load_sample_image("china.jpg").mean(axis=2) / 255
    pixels = np.unravel_index(generator.permutation(brightness.size)[:row_count], brightness.shape)
    return np.column_stack(pixels).astype(float), brightness[pixels], brightness[pixels]


DATASETS = {"friedman": make_friedman, "kinematics": make_kinematics, "photograph": load_photograph}


def fit_jaxbo(x: np.ndarray, y: np.ndarray, test_x: np.ndarray) -> Moments:
    import jaxbo

    fitted = jaxbo.GP().fit(x, y)
    mean, deviation = fitted.predict(test_x)
    return mean, deviation**2 + fitted.hyperparameters["noise"]


def train_until_converged(compute_loss: Callable[[], Any], parameters: list, optimizer_name: str) -> None:
    """Minimise a torch loss with Adam at GPyTorch's documented rate, or with L-BFGS-B as BoTorch does."""
    import torch
    from scipy.optimize import minimize
    from torch.nn.utils import parameters_to_vector, vector_to_parameters

    window, losses = STOPPING_WINDOWS[optimizer_name], []

    def record_and_check_convergence(loss: float) -> bool:
        losses.append(loss)
        return len(losses) > window and min(losses[:-window]) - min(losses[-window:]) < LOSS_TOLERANCE

    def evaluate(vector: np.ndarray) -> tuple[float, np.ndarray]:
        vector_to_parameters(torch.tensor(vector).to(parameters[0]), parameters)
        loss = compute_loss()
        gradients = torch.autograd.grad(loss, parameters)
        return loss.item(), torch.cat([item.flatten() for item in gradients]).double().cpu().numpy()

    def stop_if_converged(intermediate_result: Any) -> None:
        if record_and_check_convergence(intermediate_result.fun):
            raise StopIteration

    if optimizer_name == "lbfgs":
        start, options = parameters_to_vector(parameters).detach().cpu().numpy(), {"maxiter": MAX_ITERATIONS}
        result = minimize(
            evaluate, start, jac=True, method="L-BFGS-B", callback=stop_if_converged, options=options
        )
        vector_to_parameters(torch.tensor(result.x).to(parameters[0]), parameters)
        return
    optimizer = torch.optim.Adam(parameters, lr=0.1)
    for _ in range(MAX_ITERATIONS):
        optimizer.zero_grad()
        loss = compute_loss()
        if record_and_check_convergence(loss.item()):
            break
        loss.backward()
        optimizer.step()


def fit_gpytorch(settings: PeerSettings, x: np.ndarray, y: np.ndarray, test_x: np.ndarray) -> Moments:
    """Fit on standardised inputs and outputs, which GPyTorch's initial values assume."""
    import gpytorch
    import torch

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    placement = {"device": device, "dtype": getattr(torch, settings.dtype)}
    inputs, test_inputs = (torch.tensor((item - x.mean(0)) / x.std(0), **placement) for item in (x, test_x))
    outputs = torch.tensor((y - y.mean()) / y.std(), **placement)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()

    class Regression(gpytorch.models.ExactGP):
        def __init__(self) -> None:
            super().__init__(inputs, outputs, likelihood)
            self.mean = gpytorch.means.ConstantMean()
            self.kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(ard_num_dims=x.shape[1]))
            if settings.inducing_count:
                inducing_points = inputs[: settings.inducing_count].clone()
                self.kernel = gpytorch.kernels.InducingPointKernel(self.kernel, inducing_points, likelihood)

        def forward(self, points: Any) -> Any:
            return gpytorch.distributions.MultivariateNormal(self.mean(points), self.kernel(points))

    model = Regression().to(**placement)
    marginal_likelihood = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
    is_iterative = not settings.uses_cholesky or bool(settings.inducing_count)
    with gpytorch.settings.fast_computations(is_iterative, is_iterative, is_iterative):
        parameters = list(model.parameters())
        train_until_converged(
            lambda: -marginal_likelihood(model(inputs), outputs), parameters, settings.optimizer
        )
        with torch.no_grad():
            prediction = likelihood(model.eval()(test_inputs))
            mean, variance = (item.double().cpu().numpy() for item in (prediction.mean, prediction.variance))
    return y.mean() + y.std() * mean, y.var() * variance


def get_peak_gpu_bytes(model_name: str) -> int:
    if model_name in PEERS:
        import torch

        return torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0
    import jax

    return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0)


def measure_model(model_name: str, dataset_name: str, row_count: int) -> tuple[float, ...]:
    """Return the first and warm seconds, the peak GPU bytes, the test RMSE and the mean test log density."""
    if model_name in PEERS:
        import gpytorch  # noqa: F401
        import scipy.optimize  # noqa: F401

        fit = partial(fit_gpytorch, PEERS[model_name])
    else:
        from jaxbo import GP  # noqa: F401

        fit = fit_jaxbo
    x, y, truth = DATASETS[dataset_name](row_count + TEST_ROW_COUNT, np.random.default_rng(9))
    call = partial(fit, x[:row_count], y[:row_count], x[row_count:])
    (first_seconds, _), (warm_seconds, (mean, variance)) = time_once(call), time_once(call)
    rmse = np.sqrt(np.mean((mean - truth[row_count:]) ** 2))
    log_density = -0.5 * np.mean((y[row_count:] - mean) ** 2 / variance + np.log(2 * np.pi * variance))
    return first_seconds, warm_seconds, get_peak_gpu_bytes(model_name), rmse, log_density


def measure_rows(model_names: Sequence[str], dataset_name: str, row_count: int) -> Iterator[list[str]]:
    """Yield a table row for each model; a peer's times are also given as multiples of the first model's."""
    reference: Sequence[float] = ()
    for name in model_names:
        with tempfile.TemporaryDirectory() as cache:
            process = call_in_process(measure_model, name, dataset_name, row_count, cache=cache)
        *seconds, gpu_bytes, rmse, log_density = process.result
        times = [format_duration(item) for item in seconds]
        if reference:
            times = [
                f"{time} ({peer_seconds / our_seconds:.1f}x)"
                for time, peer_seconds, our_seconds in zip(times, seconds, reference, strict=True)
            ]
        reference = reference or seconds
        memory = [f"{process.peak_megabytes:,.0f} MB", f"{gpu_bytes / 2**20:,.0f} MB" if gpu_bytes else ""]
        label = f"GPyTorch {name}" if name in PEERS else name
        yield [dataset_name, f"{row_count:,}", label, *times, *memory, f"{rmse:.4g}", f"{log_density:.4f}"]


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_fit", description=__doc__)
    parser.add_argument("--data", nargs="+", choices=DATASETS, default=["friedman", "kinematics"])
    parser.add_argument("--rows", nargs="+", type=int, default=list(DEFAULT_PEERS))
    parser.add_argument("--peers", nargs="*", choices=PEERS, help="by default, the best for the row count")
    options = parser.parse_args(arguments)
    has_gpytorch = find_spec("gpytorch") is not None
    if not has_gpytorch:
        print("GPyTorch is not installed, so only jaxbo is measured.\n")

    def list_models(row_count: int) -> list[str]:
        default = DEFAULT_PEERS[min(DEFAULT_PEERS) if row_count <= min(DEFAULT_PEERS) else max(DEFAULT_PEERS)]
        peers = [default] if options.peers is None else options.peers
        return ["jaxbo", *(peers if has_gpytorch else [])]

    cases = [(list_models(count), name, count) for name in options.data for count in options.rows]
    print_table(HEADER, (row for case in cases for row in measure_rows(*case)))


if __name__ == "__main__":
    main(sys.argv[1:])
