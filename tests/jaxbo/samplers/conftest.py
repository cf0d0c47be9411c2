"""Each distinct problem, table capacity and batch size compiles another program, so tests share them."""

import pytest

from jaxbo import Problem


@pytest.fixture
def limited_problem(square):
    """The one problem with a limit and a standard error."""
    return Problem(square, minimize="value", at_least={"trades": 30}, standard_error="error")
