import itertools

import jax
import numpy as np
import pytest

from jaxbo import Choice, Float, Int, Problem, Random, Study, minimize
from jaxbo.space.space import Space

RANGES = Space.create_from_parameters(
    {"a": Float(-3, 0.1), "b": Float(1e-5, 0.1, log=True), "c": Int(-2, 2), "d": Int(2, 400, log=True)}
)
# Children precede their parents, which must not matter.
CONDITIONAL = {
    "decay": Float(1e-4, 1, log=True, when={"schedule": "cosine", "layers": range(2, 4)}),
    "schedule": Choice(["flat", "cosine"], when={"solver": ["sgd", (1, 2)]}),
    "weights": Float(0, 4, shape=(2,), when={"solver": (1, 2)}),
    "solver": Choice(["adam", "sgd", (1, 2)]),
    "layers": Int(1, 3),
}


def test_cube_corners_decode_to_exact_bounds():
    assert [*RANGES.decode_values(np.zeros(4)).values()] == [-3, 1e-5, -2, 2]
    assert [*RANGES.decode_values(np.ones(4)).values()] == [0.1, 0.1, 2, 400]


def test_uniform_points_decode_uniformly_on_each_scale():
    params = RANGES.decode_arrays(np.tile((np.arange(1000)[:, None] + 0.5) / 1000, 4))
    assert np.median(params["b"]) == pytest.approx(1e-3, rel=1e-3)
    assert np.bincount(params["c"] + 2).tolist() == [200] * 5
    assert np.median(params["d"]) == pytest.approx(np.sqrt(1.5 * 400.5), abs=0.6)


def test_coordinates_agree_between_numpy_and_jax_and_round_trip(float64):
    cube = RANGES.cube
    points = cube.snap_points(np.random.default_rng(0).random((200, 4)))
    coordinates = cube.convert_to_coordinates(points)
    np.testing.assert_allclose(jax.jit(cube.convert_to_coordinates)(points), coordinates, rtol=1e-12)
    np.testing.assert_allclose(cube.convert_to_points(coordinates), points, atol=1e-12)


def test_grid_points_have_unique_fingerprints():
    space = Space.create_from_parameters({"a": Int(-3, 4), "b": Int(1, 300, log=True), "c": Int(7, 7)})
    points = [space.encode_params({"a": a, "b": b, "c": 7})[1] for a in range(-3, 5) for b in range(1, 301)]
    assert len(set(space.cube.hash_points(np.array(points)))) == space.cube.size == 2400


def test_each_of_many_binary_parameters_changes_fingerprint():
    space = Space.create_from_parameters({f"flag{index}": Int(0, 1) for index in range(100)})
    assert len(set(space.cube.hash_points(np.eye(101, 100)))) == 101


def test_float_lattice_has_no_fingerprint_collisions():
    lattice = np.array(list(itertools.product(np.arange(17) / 16, repeat=3)))
    cube = Space.create_from_parameters(dict.fromkeys("abc", Float(0, 1))).cube
    assert len(set(cube.hash_points(lattice))) == 17**3


def test_space_decodes_in_float64_after_float32():
    space = Space.create_from_parameters({"a": Float(0.1, 0.7)})
    decode = jax.jit(lambda point: space.decode_arrays(point)["a"])
    assert decode(np.zeros(1)) == np.float32(0.1)
    with jax.enable_x64():
        assert float(decode(np.zeros(1))) == 0.1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": Int(0, 1, when={"solvr": "sgd"})}, "'solvr'; use one of"),
        ({"x": Int(0, 1, when={"solver": ["sgd", "lbfgs"]})}, "never 'lbfgs'"),
        ({"x": Int(0, 1, when={"layers": 4})}, "never 4"),
        ({"x": Int(0, 1, when={"decay": 0.1})}, "name a Choice"),
        ({"x": Int(0, 1, when={"x": 1})}, "cycle, 'x' -> 'x'"),
        ({"layers": Int(1, 3, when={"x": 0}), "x": Int(0, 1, when={"layers": 1})}, "'layers' -> 'x' -> 'lay"),
        ({"x": Int(0, 1, when={"solver": []})}, "never active"),
        ({"x": Int(0, 1, when={"solver": "adam", "schedule": "flat"})}, "never active"),
    ],
)
def test_invalid_condition_raises(changes, message):
    with pytest.raises(ValueError, match=message):
        Problem(CONDITIONAL | changes, minimize="value")


def test_objective_and_result_contain_only_active_parameters():
    calls, names = [], list(CONDITIONAL)
    table = minimize(lambda p: calls.append(p) or 0, CONDITIONAL, sampler=Random(), trials=60).trials
    for p in calls:
        assert ("schedule" in p) == (p["solver"] != "adam")
        assert ("weights" in p) == (p["solver"] == (1, 2))
        assert ("decay" in p) == (p.get("schedule") == "cosine" and p["layers"] > 1)
    assert table[names].notna().to_numpy().tolist() == [[name in p for name in names] for p in calls]
    assert (table.solver == "adam").sum() == 3

    replica = Study(Problem(CONDITIONAL, minimize="value"))
    for row in table[names].to_dict("records"):
        replica.add(row, 0)
    assert replica.result().trials.to_string() == table.to_string()


def test_completed_fills_in_defaults_in_space_order():
    space = Space.create_from_parameters(CONDITIONAL)
    params = space.completed({"layers": 3, "solver": "adam", "schedule": "cosine"})
    assert [*params] == [*CONDITIONAL]
    assert params.pop("weights").tolist() == [2, 2]
    assert params == {"decay": pytest.approx(0.01), "schedule": "flat", "solver": "adam", "layers": 3}
    assert space.completed({"layers": 2, "solver": "sgd", "schedule": "cosine", "decay": 0.3})["decay"] == 0.3
    with pytest.raises(ValueError, match="no 'schedule'"):
        space.completed({"layers": 3, "solver": "sgd"})


def test_space_with_float_in_rare_branch_is_not_exhausted():
    space = {"c": Int(1, 100), "x": Float(0, 1, when={"c": 7})}
    result = minimize(lambda p: 0, space, sampler=Random(), trials=128)
    assert result.stopped == "trials"
    assert np.unique(result.trials.c[result.trials.c != 7], return_counts=True)[1].max() == 1
