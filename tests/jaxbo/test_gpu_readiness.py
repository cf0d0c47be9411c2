"""GPU checks that need no GPU: whole searches are lowered for CUDA in float32, and the text is inspected."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental.xla_metadata import set_xla_metadata

import jaxbo
from jaxbo import Bayes, Choice, Float, Int, Problem, Search
from jaxbo.acquisitions import Thompson
from jaxbo.kernels import RBF, Matern32

SPACE = {"x": Float(0, 1), "n": Int(1, 9), "kind": Choice(["a", "b", "c"])}
MIXED = Problem(SPACE, minimize="loss", where=lambda p: p["x"] < p["n"] / 2)
FRONT = Problem(SPACE, minimize="loss", maximize="gain", at_most={"cost": 5})
WIDE = Problem({"x": Float(0, 1), "n": Float(0, 1), "rest": Float(0, 1, shape=(100,))}, minimize="loss")
ADAM = optax.adam(0.1)

SEARCHES = {
    "Random": (MIXED, jaxbo.Random()),
    "Sobol": (MIXED, jaxbo.Sobol()),
    "LatinHypercube": (MIXED, jaxbo.LatinHypercube()),
    "Grid": (MIXED, jaxbo.Grid()),
    "TPE": (MIXED, jaxbo.TPE()),
    "SuccessiveHalving": (MIXED, jaxbo.SuccessiveHalving(jaxbo.Random(), max_budget=3)),
    "Hyperband": (MIXED, jaxbo.Hyperband(max_budget=3)),
    "Embedded": (WIDE, jaxbo.Embedded(jaxbo.Random())),
    "Bayes": (MIXED, Bayes()),
}
OTHER_PATHS = {
    "a batch": (MIXED, Bayes(), 4),
    "goals and a limit": (FRONT, Bayes()),
    "many dimensions and trials": (WIDE, Bayes(), None, 300),
    "Thompson": (MIXED, Bayes(acquisition=Thompson())),
    "autodiff": (MIXED, Bayes(kernel=RBF() + Matern32(), fit_optimizer=ADAM, acquisition_optimizer=ADAM)),
}


def compute_outcomes(p, *budget):
    return {"loss": p["x"] + p["n"], "gain": p["x"], "cost": p["n"]}


def check_lowering(function, argument):
    """Assert that there is no host or CPU-only call, no CPU compiler hint, and no product in TF32."""
    text = jax.jit(function).trace(argument).lower(lowering_platforms=("cuda",)).as_text()
    calls = re.findall(r"custom_call @([\w.]+)", text)
    products = re.findall(r"stablehlo\.(?:dot|convolution).*", text)
    assert not [name for name in calls if not name.startswith(("cusolver_", "cu_", "mhlo."))]
    assert not re.findall(r"xla_cpu\w*", text)
    assert not [line for line in products if line.count("HIGHEST") != 2]


def check_search(problem, sampler, batch=None, trials=16):
    search = Search(problem, sampler=sampler, trials=trials)
    check_lowering(lambda key: search.run(key, compute_outcomes, batch), jax.random.key(0))


@pytest.fixture(autouse=True)
def gpu_backend(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


@pytest.mark.parametrize("name", SEARCHES)
def test_search_lowers_to_gpu_only_code_at_full_precision(name):
    check_search(*SEARCHES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHER_PATHS)
def test_other_bayes_paths_lower_to_gpu_only_code_at_full_precision(name):
    check_search(*OTHER_PATHS[name])


def test_lowering_cases_cover_every_public_sampler():
    assert {name for name in jaxbo.__all__ if hasattr(getattr(jaxbo, name), "propose")} == set(SEARCHES)


@pytest.mark.parametrize(
    ("function", "fault"),
    [
        (lambda x: x @ x, "dot_general"),
        (lambda x: jax.ffi.ffi_call("lapack_spotrf_ffi", x)(x), "lapack"),
        (lambda x: set_xla_metadata(x + x, xla_cpu_small_call="true"), "xla_cpu"),
        # Without a GPU, JAX itself refuses to lower a callback for one.
        (lambda x: jax.pure_callback(abs, x, x), "callback|lowering platform cuda"),
    ],
)
def test_lowering_check_detects_each_fault(function, fault):
    with pytest.raises((AssertionError, ValueError), match=fault):
        check_lowering(function, jnp.ones((2, 2)))
