import pytest

from sweeper.formatting import count, decimal_duration, dollars, duration, gib


@pytest.mark.parametrize(
    ("formatter", "cases"),
    [
        (lambda n: count(n, "run"), {0: "0 runs", 1: "1 run", 1200: "1,200 runs"}),
        (dollars, {0: "$0.00", 0.0042: "$0.0042", 0.1: "$0.10", 1234.5: "$1,234.50"}),
        (duration, {0.4: "0s", 59.6: "1m 00s", 125: "2m 05s", 5400: "1h 30m"}),
        (decimal_duration, {89: "89 s", 126: "2.1 min", 5400: "1.50 h"}),
        (gib, {0: "0.0 GiB", 45 << 29: "22.5 GiB"}),
    ],
)
def test_formats(formatter, cases):
    assert {value: formatter(value) for value in cases} == cases
