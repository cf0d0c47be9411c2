from backtest.tuning.windows import split_training_rows


def test_partial_budget_keeps_latest_rows_or_latest_windows():
    assert split_training_rows([range(900)], 1, 1 / 9) == [range(800, 900)]
    assert split_training_rows([range(900)], 3, 1 / 3) == [range(600, 900)]
    assert split_training_rows([range(100), range(200, 250)], 1, 0.5) == [range(75, 100), range(200, 250)]
