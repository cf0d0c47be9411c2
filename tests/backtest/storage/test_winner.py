import numpy as np
import pytest

import backtest
import jaxbo
from backtest.indicators import ema, sma
from backtest.storage.winner import SavedWinner, read_winner, write_winner


def test_array_and_object_parameters_are_restored(tmp_path):
    space = {"average": jaxbo.Choice([sma, ema]), "weights": jaxbo.Float(0.1, 1, shape=(3,))}
    params = jaxbo.Problem(space, maximize="value").space.decode_values(np.array([0.9, 0.1, 0.5, 0.7]))
    metrics = {"sharpe": 1.0, "total_return": 0.5, "trades": 3}
    times = np.array(["2024-01-01", "2024-01-02"], "datetime64[s]")
    path = tmp_path / "winner.json"
    write_winner(SavedWinner(params, metrics, times, "hash", (backtest.Costs(), 1.0, 0)).to_json(space), path)
    restored = read_winner(path, space).params
    assert restored["average"] is params["average"] is ema
    assert restored["weights"].tolist() == params["weights"].tolist()
    with pytest.raises(ValueError, match="space must contain the parameter 'average'"):
        read_winner(path, {})
