import numpy as np
import pytest
import torch

from rlpipe.formulas.expression import Expression, functions_of

TORCH = functions_of(torch, lambda values: torch.as_tensor(values, dtype=torch.float64))
VALUES = {-1: [1.0, -2.0, 0.0], 0: [0.0, 3.0, -1.5], 1: [2.0, 3.0, 0.5]}


@pytest.mark.parametrize(
    "text",
    [
        "-abs(next(a) - 2) - 0.1 * (a - prev(a)) ** 2 + pi",
        "1 if 0 < a <= 3 or not prev(a) else a % 2",
        "where(a == next(a), max(a, 1, prev(a)), clip(a, -1, 1)) + (a != 0 and a >= 1)",
        "atan2(a, 2) * sign(a) / sqrt(exp(+a)) + log(min(2, 3)) + tanh(sin(cos(a)))",
    ],
)
def test_torch_gives_what_numpy_gives(text):
    expression = Expression(text, "data.reward")
    expected = expression.value(lambda _, shift: np.array(VALUES[shift]))
    found = expression.value(lambda _, shift: TORCH["as_float"](VALUES[shift]), TORCH)
    np.testing.assert_allclose(found, expected)
    parts = [term.value(lambda _, shift: np.array(VALUES[shift])) for term in expression.terms()]
    np.testing.assert_allclose(sum(parts), expected)


def test_terms_carry_their_signs():
    expression = Expression("-abs(next(`T 1`) - sp) - 0.1 * abs(u) - (a - b)", "data.reward")
    terms = expression.terms()
    assert [term.text for term in terms] == ["-abs(next(`T 1`) - sp)", "-0.1 * abs(u)", "-a", "b"]
    assert [(each.column, shift) for each, shift in terms[0].reads] == [("T 1", 1), ("sp", 0)]
