from datetime import date, timedelta
from pathlib import Path

import pendulum
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers

MINUTE, HOUR, DAY = 60, 3600, 86400


@pytest.mark.parametrize(
    ("parser", "meaning", "spellings"),
    [
        (parsers.count, 8, [8, "8", " 8\n", "+8", 8.0, "8.0", "08"]),
        (parsers.megabytes, 16384, [16384, "16384", "16G", "16 GiB", "16gb", "16384M", "16384 MB", "16Gi", 16384.0]),
        (parsers.megabytes, 1536, ["1.5G"]),
        (parsers.megabytes, 1024 * 1024, ["1T"]),
        (parsers.boolean, True, [True, "True", "true", " TRUE ", "yes", "on", 1, "1"]),
        (parsers.boolean, False, [False, "False", "false", "no", "off", 0]),
        (parsers.seconds, 90, [90, "90", "90s", "1.5 min", timedelta(seconds=90), "1m30s"]),
        (
            collection_parsers.names,
            ("A", "B"),
            ["A,B", "A;B", "A, B,", ["A", "B"], "['A', 'B']", '["A", "B"]', {"B", "A"}],
        ),
        (
            collection_parsers.words,
            ("-R", "a b"),
            ["-R 'a b'", '-R "a b"', ["-R", "a b"], '["-R", "a b"]', "-R\n'a b'"],
        ),
        (collection_parsers.flags, ("-R", "a b", "--c=d e"), [["-R 'a b'", "--c=d e"], "-R 'a b' --c='d e'"]),
        (collection_parsers.lines, "a\nb", ["a\nb", "a\r\nb\r\n", ["a", "b"]]),
        (collection_parsers.mapping, {}, [None, "", " ", "{}", "null", "None", {}]),
        (
            collection_parsers.mapping,
            {"a": "x,y", "b": "2"},
            [
                '{"a": "x,y", "b": "2"}',
                "{'a': 'x,y', 'b': '2',}",
                '\ufeff{"a": "x,y",\r\n "b": "2"}\n',
                '"{\\"a\\": \\"x,y\\", \\"b\\": \\"2\\"}"',
                "a=x,y,b=2",
                "a = x,y\nb = 2",
            ],
        ),
        (collection_parsers.mapping, {"a": True, "b": None}, ["{'a': true, 'b': None}"]),
    ],
)
def test_spellings_of_one_value_agree(parser, meaning, spellings):
    assert [parser(spelling) for spelling in spellings] == [meaning] * len(spellings)


@pytest.mark.parametrize(
    ("spelling", "seconds"),
    [
        (90, 90 * MINUTE),
        ("90", 90 * MINUTE),
        ("1:30", 90),
        ("36:00:05", 36 * HOUR + 5),
        ("2-12", 60 * HOUR),
        ("2-12:30", 60 * HOUR + 30 * MINUTE),
        ("2-12:30:05", 60 * HOUR + 30 * MINUTE + 5),
        ("1h30m", 90 * MINUTE),
        ("PT4H", 4 * HOUR),
        ("UNLIMITED", 365 * DAY),
        (pendulum.duration(days=9, hours=2), 9 * DAY + 2 * HOUR),
        (str(pendulum.duration(days=9, hours=2)), 9 * DAY + 2 * HOUR),
    ],
)
def test_time_takes_slurms_spellings_and_durations(spelling, seconds):
    assert parsers.time_limit(spelling) == timedelta(seconds=seconds)


@given(st.integers(1, 300 * DAY))
def test_a_timedelta_that_a_template_printed_keeps_its_length(seconds):
    assert parsers.time_limit(str(timedelta(seconds=seconds)), ambiguous_on="LSF") == timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("parser", "values"),
    [
        (parsers.count, [-1, "2.5", True, "two", "1,000", "1.000", "", [1], 10**5000]),
        (parsers.positive, [0, "0"]),
        (parsers.megabytes, [0, -1, "16 gigs", "1,5G", "1.5", "G", True, "nan"]),
        (parsers.boolean, ["maybe", 2, None]),
        (parsers.seconds, [0, -1, "nan", "inf", True, timedelta(0)]),
        (parsers.time_limit, [0, -5, "soon", "1:2:3:4", "4 fortnights", "1:30.5", True, timedelta(0), "9" * 30]),
        (parsers.time_limit, ["9" * 30 + "w", "9" * 30 + "-1", "P1M"]),
        (collection_parsers.mapping, ["gpu", "[1]", '{"a": ', 3, "{" * 100_000, "[" * 100_000]),
        (collection_parsers.words, ["-R 'a", {"a": 1}, [None]]),
    ],
    ids=lambda each: getattr(each, "__name__", ""),
)
def test_a_wrong_value_is_refused_with_its_field_and_a_remedy(parser, values):
    for value in values:
        with pytest.raises(InvalidJob, match=r"^field=.+; .+") as refusal:
            parsers.parse("field", value, parser)
        assert len(str(refusal.value)) < 500


@given(st.text("0123456789:-.,;= dhmsGpt{}[]'\"\\\0") | st.text() | st.floats() | st.lists(st.none() | st.binary()))
def test_no_input_gets_anything_but_a_value_or_a_refusal(value):
    scalars = [parsers.count, parsers.megabytes, parsers.seconds, parsers.time_limit, parsers.text]
    for parser in [
        *scalars,
        collection_parsers.mapping,
        collection_parsers.words,
        collection_parsers.names,
        collection_parsers.lines,
    ]:
        try:
            outcome = parsers.parse("field", value, parser)
        except InvalidJob as refusal:
            outcome = refusal
        assert outcome is not None


def test_values_become_the_text_that_a_program_expects():
    values = [1e-4, 3, True, Path("/a b"), date(2026, 1, 2), {"é": [1, None, Path("p")]}, " as is\n"]
    texts = ["0.0001", "3", "True", "/a b", "2026-01-02", '{"é": [1, null, "p"]}', " as is\n"]
    assert [collection_parsers.argument(value) for value in values] == texts


def test_a_list_that_holds_itself_is_refused():
    loop = []
    loop += [loop, loop]
    with pytest.raises(ValueError, match="nested more than 64"):
        collection_parsers.argument(loop)
