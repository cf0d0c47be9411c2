"""Which device a study's programs run on. Each test has its own parameter names, so that it compiles."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import pytest

import jaxbo
from jaxbo import Bayes, Choice, Float, Problem, Search, Study
from jaxbo.kernels import RBF, Matern32
from jaxbo.runtime.workload import Workload
from jaxbo.study import step


@dataclass(frozen=True)
class SlowRandom(jaxbo.Random):
    """Reports a workload that repays a GPU over 100 trials, and not over 25."""

    def estimate_workload(self, problem, capacity, batch_size):
        return Workload(2e9 * batch_size, 1)


def make_problem(name):
    return Problem({name: Float(0, 1)}, minimize="value")


def run_trials(study, count):
    for _ in range(count):
        study.tell(study.ask(), 1.0)


@pytest.fixture
def step_devices(monkeypatch):
    """A list that gains the device of each suggestion."""
    devices, get_program = [], step.get_program
    monkeypatch.setattr(
        step, "get_program", lambda *arguments: devices.append(arguments[-1]) or get_program(*arguments)
    )
    return devices


def test_small_study_compiles_only_for_cpu(compilation_devices, tmp_path):
    def evaluate_params(params):
        objective_devices.add(jax.default_device.value)
        return params["small"] ** 2

    objective_devices = set()
    space = {"small": Float(0, 1), "kind": Choice([1, 2, 3]), "child": Float(0, 1, when={"kind": 2})}
    problem = Problem(space, minimize="value", where=lambda p: jnp.tanh(p["small"]) < 0.6)
    first = [{"small": 0.1, "kind": 1}]
    result = jaxbo.optimize(
        evaluate_params, problem, sampler=jaxbo.Grid(), trials=12, first=first, journal=tmp_path / "journal"
    )
    assert result.recommended == result.best_params
    assert result.importances["small"] > 0.5
    jaxbo.plots.acquisition(result)
    Study(problem, sampler=Bayes(kernel=RBF() + Matern32()))
    assert {getattr(device, "platform", device) for device in compilation_devices} == {"cpu"}
    assert objective_devices == {None}


def test_long_study_compiles_only_for_gpu(mock_gpu, compilation_devices):
    result = jaxbo.optimize(lambda p: p["long"], make_problem("long"), sampler=SlowRandom(), trials=100)
    assert result.recommended == result.best_params
    assert set(compilation_devices) == {mock_gpu}


def test_requested_device_overrides_choice(mock_gpu, step_devices):
    with jax.default_device("cpu"):
        Study(make_problem("x"), sampler=SlowRandom(), trials=100).ask()
    assert step_devices == ["cpu"]


def test_added_trials_do_not_count_as_work_after_resuming(mock_gpu, step_devices, tmp_path):
    for added_count in (0, 90):
        for is_resumed in (False, True):
            journal = tmp_path / str(added_count)
            with Study(make_problem("x"), sampler=SlowRandom(), trials=100, journal=journal) as study:
                for _ in range(0 if is_resumed else added_count):
                    study.add({"x": 0.5}, 1.0)
                run_trials(study, 1 if added_count else 45)
    assert step_devices == [mock_gpu] * 90 + ["cpu"] * 2


def test_study_of_unknown_length_moves_to_gpu_once_it_is_long(mock_gpu, step_devices, monkeypatch):
    monkeypatch.setattr(step, "_MODEL_FREE_CAPACITIES", (256,))  # Then 512 and 1024.
    run_trials(Study(make_problem("x"), sampler=SlowRandom()), 518)
    assert step_devices == ["cpu"] * 512 + [mock_gpu] * 6


def test_last_single_trial_of_batched_study_stays_on_cpu(mock_gpu, step_devices):
    jaxbo.optimize(lambda p: p["x"], make_problem("x"), sampler=SlowRandom(), trials=101, batch=50)
    assert step_devices == [mock_gpu, mock_gpu, "cpu"]


def test_background_compilation_uses_device_of_later_asks(mock_gpu, compilation_devices):
    study = Study(make_problem("background"), sampler=SlowRandom(), trials=100)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(study.prepare_compilation(study.table.get_future_search(1))).result()
    assert set(compilation_devices) == {mock_gpu}
    compilation_devices.clear()
    study.ask()
    assert compilation_devices == []


def test_study_continues_on_cpu_when_gpu_is_out_of_memory(mock_gpu, monkeypatch):
    def compile_unless_gpu(search, size, compile_step=step._compile_step):
        if jax.default_device.value == mock_gpu:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return compile_step(search, size)

    monkeypatch.setattr(step, "_compile_step", compile_unless_gpu)
    with pytest.warns(UserWarning, match="continue on the CPU.*Out of memory") as caught:
        result = jaxbo.optimize(lambda p: p["full"], make_problem("full"), sampler=SlowRandom(), trials=100)
    assert (len(caught), len(result.trials)) == (1, 100)


@pytest.mark.parametrize(
    ("sampler", "dimension_count", "trial_count", "batch_size", "expects_gpu"),
    [
        (Bayes(), 6, 100, 1, False),
        (Bayes(), 20, 200, 1, False),
        (Bayes(), 6, 200, 8, False),
        (Bayes(), 20, 2000, 1, True),
        (Bayes(), 500, 512, 1, True),
        (jaxbo.Embedded(dimensions=4), 500, 256, 1, False),
        (jaxbo.TPE(), 20, 2000, 1, False),
    ],
)
def test_device_for_builtin_samplers(
    mock_gpu, sampler, dimension_count, trial_count, batch_size, expects_gpu
):
    problem = Problem({"x": Float(0, 1, shape=dimension_count)}, minimize="value")
    search = Search(problem, sampler, step.choose_capacity(trial_count, trial_count, sampler))
    device = step.choose_study_device(search, batch_size, trial_count).device
    assert device == (mock_gpu if expects_gpu else "cpu")
