import math

import pytest

from airflow_torchx.ui.sweep_table import MAX_ROWS, Member, TableQuery, arguments_of, table


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        (
            {"args": ["a.py", "--lr", 0.1, "--amp", "-n", "-3"]},
            {"args[0]": "a.py", "--lr": 0.1, "--amp": "true", "-n": "-3"},
        ),
        ({"args": ["--lr=0.1", "model.depth=4"]}, {"--lr": "0.1", "model.depth": "4"}),
        ({"op_kwargs": {"lr": 1, "optimizer": {"name": "sgd"}}, "image": None}, {"lr": 1, "optimizer.name": "sgd"}),
        ({"env": {"SEED": "1"}, "secret_env": {"KEY": "x"}, "gpu": 2}, {"env.SEED": "1", "gpu": 2}),
    ],
)
def test_a_tasks_fields_become_named_arguments(fields, expected):
    assert arguments_of(fields) == expected


def test_only_arguments_that_differ_get_a_column():
    members = [Member(n, "RUNNING", arguments={"lr": n, "data": "same"}, result=n or None) for n in range(2)]
    page, _ = table([*members, Member(2, "NOT_STARTED")], TableQuery())
    assert page["columns"] == [("argument", "lr"), ("result", "")]
    assert [row["cells"] for row in page["rows"]] == [[0, None], [1, 1], [None, None]]


@pytest.mark.parametrize(("descending", "order"), [(False, [4, 1, 2, 0, 3, 5]), (True, [1, 4, 2, 0, 3, 5])])
def test_numbers_sort_by_value_and_what_is_missing_or_not_finite_comes_last(descending, order):
    values = [math.nan, "10", "text", None, 9, -math.inf]
    members = [Member(index, "SUCCEEDED", result={"loss": value}) for index, value in enumerate(values)]
    _, shown = table(members, TableQuery("result:loss", descending))
    assert [member.index for member in shown] == order


def test_the_best_of_a_large_sweep_is_found_beyond_the_first_rows():
    members = [Member(index, "SUCCEEDED", result=abs(index - 7777)) for index in range(10_000)]
    page, _ = table(members, TableQuery("result:"))
    assert (len(page["rows"]), page["rows"][0]["index"]) == (MAX_ROWS, 7777)
