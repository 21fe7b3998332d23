from hypothesis import given
from hypothesis import strategies as st

from sweeper.store.series.columns import Table

VALUES = st.floats(allow_nan=False) | st.integers() | st.booleans() | st.none() | st.text(max_size=2)
ROWS = st.fixed_dictionaries(
    {"step": st.integers(0, 6), "values": st.dictionaries(st.sampled_from("abc"), VALUES)}
)


@given(st.lists(st.lists(ROWS, max_size=6), max_size=3))
def test_columns_hold_what_a_dict_for_each_step_would(batches):
    table, expected = Table(), {}
    for batch in batches:
        table.extend("attempt", batch)
        for row in batch:
            if row["values"]:
                expected.setdefault(row["step"], {}).update(row["values"])

    def typed(rows):
        return [(step, sorted((name, repr(value)) for name, value in row.items())) for step, row in rows]

    assert typed(table.in_order().rows().items()) == typed(sorted(expected.items()))
    assert list(table.in_order().before(3).rows()) == sorted(step for step in expected if step < 3)
