"""Every search of the square here is `Random` or the default `Bayes`, whose programs other tests compile."""

import contextlib
import json
import math
import pickle
import shutil
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import jaxbo
from jaxbo import Choice, Float, Int, Problem, Random, Study, minimize, read_journal
from jaxbo.study.journal.description import describe_problem

VERSION_1_PATH = Path(__file__).parent / "stored" / "journal-1.jsonl"
RANDOM = {"sampler": Random()}
assert_identical = partial(assert_frame_equal, check_exact=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "study.jsonl"


def record_calls(objective, calls):
    return lambda *arguments: calls.append(arguments) or objective(*arguments)


@pytest.mark.parametrize(
    "options",
    [
        {"trials": 14},
        {"trials": 7, "batch": 4, "vectorized": True, **RANDOM},
        {"trials": 9, "batch": 4, "first": [{"x": 0.5, "y": 0.5}] * 2 + [{"x": 0, "y": 1}], **RANDOM},
        {"trials": 20, "patience": 3, **RANDOM},
    ],
    ids=["bayes", "vectorized", "first", "patience"],
)
def test_resuming_truncated_journal_reproduces_uninterrupted_run(square, bowl, path, options):
    earlier = minimize(bowl, square, trials=2, seed=9, **RANDOM)
    expected = minimize(bowl, square, earlier=earlier, **options)
    minimize(bowl, square, earlier=earlier, journal=path, **options)
    content, size = path.read_bytes(), 0
    for number, line in enumerate(content.splitlines(keepends=True)):
        size += len(line)
        # In turn: the whole line, all but its line break, and half of it.
        path.write_bytes(content[: size - (0, 1, len(line) // 2)[(number + 2) % 3]])
        resumed = minimize(bowl, square, earlier=earlier, journal=path, **options)
        assert_identical(resumed.trials, expected.trials)
        assert_identical(read_journal(path).trials, expected.trials)
        assert resumed.stopped == expected.stopped


def test_larger_trial_count_extends_finished_study_without_repeats(square, bowl, path):
    calls = []
    for trials in (4, 4, 7, 5):
        result = minimize(record_calls(bowl, calls), square, trials=trials, journal=path, **RANDOM)
    assert len(calls) == 7
    assert_identical(result.trials, minimize(bowl, square, trials=7, **RANDOM).trials)


def test_grid_resumes_its_order_and_refines_with_more_trials(square, bowl, path):
    run = partial(minimize, bowl, square, sampler=jaxbo.Grid(), journal=path)
    run(trials=9, callback=lambda result: len(result.trials) == 4)
    assert_identical(run(trials=9).trials, run(trials=9, journal=None).trials)
    assert len(run(trials=25).trials.drop_duplicates(["x", "y"])) == 25


def test_tell_rejects_trial_from_later_study_of_same_journal(problem, path):
    with Study(problem, journal=path, **RANDOM) as first, Study(problem, journal=path, **RANDOM) as second:
        trial = second.ask()
        with pytest.raises(ValueError, match="must come from this study"):
            first.tell(trial, 0.0)


def test_reopened_study_restores_pending_trials_and_accepts_their_results(problem, path):
    with Study(problem, journal=path, **RANDOM) as study:
        trials = [study.ask() for _ in range(3)]
        study.tell(trials[1], {"value": 2.0, "other": -math.inf})
    study = Study(problem, journal=path, **RANDOM)
    assert (study.pending, study.last_batch) == ([trials[0], trials[2]], range(2, 3))
    study.tell(pickle.loads(pickle.dumps(trials[2])), OSError("two\nlines, é, 5%b"))
    with pytest.raises(ValueError, match="already"):
        study.tell(trials[1], 0.0)
    table = read_journal(path).trials
    assert table.status.tolist() == ["pending", "done", "failed"]
    assert (table.other[1], table.failure[2]) == (-math.inf, "OSError: two\nlines, é, 5%b")
    for line in path.read_text().splitlines():
        json.loads(line, parse_constant=pytest.fail)


@pytest.mark.parametrize(("error", "expected_count"), [(SystemExit, 4), (KeyboardInterrupt, 7)])
def test_trial_fails_after_repeated_exits_but_not_after_interrupts(square, path, error, expected_count):
    numbers = []

    def evaluate_params(p, trial):
        numbers.append(trial.number)
        if trial.number == 1:
            raise error
        return p["x"]

    for _ in range(7):
        with contextlib.suppress(error):
            minimize(evaluate_params, square, trials=4, batch=4, journal=path, **RANDOM)
    assert numbers.count(1) == expected_count
    expected = ["failed", "done", "done"] if error is SystemExit else ["pending"] * 3
    assert read_journal(path).trials.status.tolist() == ["done", *expected]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda lines: [*lines[:3], lines[3].replace(b"0.", b"1."), *lines[4:]], "line 4 .* damaged"),
        (lambda lines: [*lines[:2], *lines[4:]], "line 3 .* damaged"),
        (lambda lines: [*lines, lines[-1]], "line 9 .* damaged"),
        (lambda lines: [*lines[:-1], lines[-1][:9] + b"\n"], "line 8 .* damaged"),
        (lambda lines: [lines[0][:40] + b"\n", *lines[1:]], "line 1 .* damaged"),
        (lambda lines: [lines[0].replace(b'"version":2', b'"version":3'), *lines[1:]], "newer format"),
        (lambda lines: [line.replace(b"\n", b"\r") for line in lines], "line 1 .* damaged"),
        (lambda lines: [*lines[:3], *map(bytes.rstrip, lines[3:])], "line 4 .* damaged"),
        (lambda lines: [b"my notes, with no line break"], "not a journal"),
        (lambda lines: [b"\nmy notes, after a blank line"], "not a journal"),
    ],
)
def test_invalid_journal_raises_with_cause_and_is_not_modified(square, bowl, path, change, message):
    minimize(bowl, square, trials=3, journal=path, **RANDOM)
    path.write_bytes(before := b"".join(change(path.read_bytes().splitlines(keepends=True))))
    for open_journal in (
        partial(minimize, bowl, square, journal=path, **RANDOM),
        partial(read_journal, path),
    ):
        with pytest.raises(ValueError, match=message):
            open_journal()
    assert path.read_bytes() == before


def test_journal_with_byte_order_mark_and_crlf_resumes(square, bowl, path):
    minimize(record_calls(bowl, []), square, trials=3, journal=path, **RANDOM)
    path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    calls = []
    minimize(record_calls(bowl, calls), square, trials=5, journal=path, **RANDOM)
    assert_identical(read_journal(path).trials, minimize(bowl, square, trials=5, **RANDOM).trials)
    assert len(calls) == 2


SPACE = {"x": Float(0, 1), "c": Choice([1, 2])}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"space": SPACE | {"x": Float(0, 2)}}, "1.0 for high of 'x', not 2.0"),
        ({"space": SPACE | {"x": Float(0, 1, when={"c": 1})}}, "when of 'x'"),
        ({"space": SPACE | {"c": Choice([1.0, 2.0])}}, "options of 'c'"),
        ({"space": dict(reversed(SPACE.items()))}, "its parameters are"),
        ({"minimize": None, "maximize": "value"}, "goals"),
        ({"at_most": {"cost": 1}}, "at_most"),
        ({"where": lambda p: p["x"] < 0.6}, "where"),
        ({"where": None}, "where"),
        ({"sampler": jaxbo.Hyperband(max_budget=9)}, "budgets"),
    ],
)
def test_different_problem_raises_with_changed_field(path, change, message):
    def open_study(sampler=None, **changed):
        settings = {"space": SPACE, "minimize": "value", "where": lambda p: p["x"] < 0.5} | changed
        Study(Problem(**settings), sampler=sampler or Random(), journal=path).close()

    open_study()
    before = path.read_bytes()
    open_study(where=lambda p: 2 * p["x"] < 1)
    with pytest.raises(ValueError, match=f"different problem: .*{message}"):
        open_study(**change)
    assert path.read_bytes() == before


def test_option_labels_are_independent_of_process():
    options = [object(), object(), lambda: 0, partial(max, 1), {"b", "a"}, {"f": len}, np.arange(2), math.nan]
    described = describe_problem(Problem({"c": Choice(options)}, minimize="value"), ())["space"]["c"][
        "options"
    ]
    assert described == [
        *("object", "object #1", "<lambda>", "partial(max, 1, {})"),
        *("{'a', 'b'}", "{'f': len}", "[0, 1]", "nan"),
    ]


def test_changed_seed_or_sampler_keeps_trials_and_warns(square, bowl, path):
    before = minimize(bowl, square, trials=12, journal=path).trials
    with pytest.warns(UserWarning, match="had the (sampler Bayes, not Random|seed 0, not 1)") as caught:
        after = minimize(bowl, square, trials=14, seed=1, journal=path, **RANDOM).trials
    assert_identical(after[:12], before)
    assert (len(after), len(caught)) == (14, 2)


def test_sampler_memory_is_reset_when_its_shape_changes(problem, path):
    def open_study(width):
        @dataclass(frozen=True)
        class CountingSampler(Random):
            def init(self, problem):
                return np.zeros(width)

            def propose(self, memory, key, problem, trials):
                proposal = super().propose(None, key, problem, trials)[1]
                return memory + 0.125, proposal._replace(
                    candidates=proposal.candidates.at[0].set(memory[0] + 0.01 * width)
                )

        return Study(problem, sampler=CountingSampler(), journal=path)

    asked = [open_study(width).ask().params["x"] for width in (1, 1, 2)]
    assert asked == pytest.approx([0.01, 0.135, 0.02])


def test_append_raises_after_another_study_has_written(problem, path):
    first, second = (Study(problem, journal=path, **RANDOM) for _ in range(2))
    trial = second.ask()
    with pytest.raises(ValueError, match="has changed"):
        first.ask()
    second.tell(trial, 1.0)
    assert (len(first.result().trials), read_journal(path).trials.value.tolist()) == (0, [1.0])


def test_full_disk_leaves_journal_intact_and_tell_can_be_retried(problem, path):
    resource = pytest.importorskip("resource")
    study = Study(problem, journal=path, **RANDOM)
    trial, before, limits = study.ask(), path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) + 10, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            study.tell(trial, 1.0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == before
    study.tell(trial, 1.0)
    assert read_journal(path).best_value == 1.0


def create_stored_problem():
    space = {
        "rate": Float(1e-4, 1, log=True),
        "depth": Int(2, 12, step=2),
        "kind": Choice(["a", None, (1, 2), abs]),
        "weights": Float(-1, 1, shape=(2,), when={"kind": ["a", abs]}),
    }
    where = lambda p: p["rate"] * p["depth"] < 1  # noqa: E731
    return Problem(space, maximize="gain", minimize="risk", at_least={"trades": 3}, where=where)


@pytest.mark.filterwarnings("ignore:the trials in")
def test_journal_of_version_1_loads_every_field(path):
    shutil.copy(VERSION_1_PATH, path)
    problem = create_stored_problem()
    opened = Study(problem, sampler=jaxbo.Hyperband(jaxbo.Bayes(), max_budget=3), journal=path).result()
    for result in (opened, read_journal(path)):
        table = result.trials
        assert table.status.tolist() == ["done", "done", "failed", "done", "done", "pending"]
        assert table.budget.tolist() == [3, 1, 1, 1, 3, 3]
        assert table.weights[0].tolist() == [0.25, -0.5]
        assert table.failure[2] == "ValueError: no trades"
        done = table[table.status == "done"]
        assert done.gain.tolist() == (done.depth * done.budget).tolist()
        assert done.risk.tolist() == done.rate.tolist()
        assert result.pareto.index.tolist() == [4]
    assert (opened.trials.kind[0], table.kind[0]) == (abs, "abs")
    # The stored points still mean the stored params.
    for point, params in zip(opened.table.points, opened.trials.to_dict("records"), strict=False):
        assert point == pytest.approx(
            problem.encode_params({name: params[name] for name in problem.space.names})[1]
        )


@pytest.mark.filterwarnings("ignore:the trials in")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_reopening_trial_upgrades_journal_of_version_1(path, encoding):
    path.write_text(VERSION_1_PATH.read_text(), encoding=encoding)
    with Study(
        create_stored_problem(), sampler=jaxbo.Hyperband(jaxbo.Bayes(), max_budget=3), journal=path
    ) as study:
        study.journal.reopen_trials([2])
    assert json.loads(path.read_bytes().splitlines()[0])["version"] == 2
    assert read_journal(path).trials.status.tolist() == ["done", "done", "pending", "done", "done", "pending"]


@pytest.mark.slow
def test_other_process_cannot_write_until_study_is_closed(problem, path, run_forked):
    script = f"""
import jaxbo
problem = jaxbo.Problem(dict.fromkeys("xy", jaxbo.Float(0, 1)), minimize="value")
study = jaxbo.Study(problem, sampler=jaxbo.Random(), journal={str(path)!r})
study.tell(study.pending[0], len(jaxbo.read_journal({str(path)!r}).trials))
"""
    with Study(problem, journal=path, **RANDOM) as study:
        study.ask({"x": 0, "y": 0})
        with pytest.raises(AssertionError, match="ValueError: another process is writing"):
            run_forked(script)
    run_forked(script)
    assert read_journal(path).best_value == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Bayes", "TPE, batches of 4", "Hyperband(TPE)"])
def test_randomly_killed_study_matches_uninterrupted_study(name):
    from benchmarks.kills import run_with_kills

    kill_count, resumed, expected = run_with_kills(name, trials=30, kills=3)
    assert_identical(resumed, expected)
    assert kill_count


def test_tightened_constraint_with_same_hash_is_rejected(square, path):
    def open_study(bound):
        return Study(
            Problem(square, minimize="value", where=lambda p: abs(p["x"] - 0.5) >= bound),
            journal=path,
            **RANDOM,
        )

    with open_study(1e-7) as study:
        study.add({"x": 0.500001, "y": 0.5}, 0.0)
    assert open_study(2e-7).result().best_value == 0
    with pytest.raises(ValueError, match="trial 0 violates where"):
        open_study(1e-5)
