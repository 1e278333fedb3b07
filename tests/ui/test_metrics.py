import json
import math
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.ui.curves import MAX_BUCKETS, MAX_CURVES, Curve
from airflow_torchx.ui.metrics import PAGE, MetricsReader, last_values
from tests.ui.streams import finished_stream


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return finished_stream(tmp_path_factory.mktemp("root"), "metrics")


@pytest.fixture
def plots_of(finished):
    """Append to the file, and return the plots of one reader that follows it."""
    (stream, path), reader = finished, MetricsReader()
    path.write_bytes(b"")

    def append(data, pages=math.inf, ended=False):
        with path.open("ab") as file:
            file.write(data.encode() if isinstance(data, str) else data)
        while pages:
            reader.feed(stream.read(reader.offset, PAGE), ended=ended)
            pages = pages - 1 if reader.behind else 0
        return reader.plots()

    return append


def test_numbers_are_plotted_against_the_step(plots_of):
    entries = [
        {"step": 10, "loss": 2.5, "time": 1e9, "phase": "warm-up", "best": True, "val": {"accuracy": 0.5}},
        {"step": 20, "loss": 1, "lr": None},
    ]
    assert plots_of("".join(f"{json.dumps(entry)}\n" for entry in entries))["curves"] == {
        "loss": {"x": [10, 20], "y": [2.5, 1], "count": 2, "last": 1, "gaps": []},
        "val/accuracy": {"x": [10], "y": [0.5], "count": 1, "last": 0.5, "gaps": []},
    }


@pytest.mark.parametrize(
    "bad",
    [
        b'{"loss": 0.',
        b"[1, 2]",
        b'{"\xff": 1}',
        b'{"a":' * 5000 + b"1" + b"}" * 5000,
        b"x" * 900_000,
    ],
    ids=lambda line: repr(line[:20]),
)
def test_a_broken_line_is_skipped_and_counted(plots_of, bad):
    plots = plots_of(b'{"step": 1, "loss": 3}\n\n' + bad + b'\n{"step": 3, "loss": 2}\n')
    assert (plots["skipped"], list(plots["curves"]), plots["curves"]["loss"]["y"]) == (1, ["loss"], [3, 2])


@pytest.mark.parametrize(
    ("written", "shown"),
    [("NaN", "NaN"), ('"NaN"', "NaN"), ("-Infinity", "-Infinity"), ("1e999", "Infinity"), ("9" * 400, "Infinity")],
    ids=lambda text: text[:10],
)
def test_a_value_that_is_not_finite_is_marked_and_its_line_is_kept(plots_of, written, shown):
    def lines(*losses):
        return "".join(f'{{"loss": {loss}, "rate": 1}}\n' for loss in losses)

    curves = plots_of(lines(3, written, written))["curves"]
    assert curves["loss"] == {"x": [1], "y": [3], "count": 1, "last": shown, "gaps": [(2, shown)]}
    assert curves["rate"]["count"] == 3
    recovered = plots_of(lines(written, 2))["curves"]["loss"]
    assert (recovered["last"], recovered["gaps"]) == (2, [(2, shown)])


def test_a_byte_order_mark_and_windows_line_ends_change_nothing(plots_of):
    assert plots_of(b'\xef\xbb\xbf{"loss": 3}\r\n{"loss": 2}\r\n')["curves"]["loss"]["y"] == [3, 2]


def test_the_end_of_a_file_gives_each_metrics_last_value():
    tail = b'ss": 9}\n{"step": 1, "loss": 3, "val": {"loss": 4}}\n{"step": 2, "loss": 2}\n{"loss": 1'
    assert last_values(tail) == {"loss": 2, "val/loss": 4}


def test_a_half_written_line_waits_for_its_end_or_for_the_jobs(plots_of):
    assert plots_of('{"loss": 3}\n{"lo')["skipped"] == 0
    assert plots_of('ss": 2}\n{"loss": 1}')["curves"]["loss"]["y"] == [3, 2]
    assert plots_of("", ended=True)["curves"]["loss"]["y"] == [3, 2, 1]


def test_a_long_file_is_read_in_turns_into_a_short_curve_that_keeps_a_spike(plots_of):
    text = "".join(f'{{"step": {n}, "loss": {99 if n == 54_321 else 1 / (n + 1)}}}\n' for n in range(100_000))
    assert plots_of(text, pages=1)["behind"]
    plots = plots_of("")
    loss = plots["curves"]["loss"]
    assert (plots["behind"], plots["read"], loss["count"]) == (False, len(text), 100_000)
    assert len(loss["x"]) <= 2 * MAX_BUCKETS + 2
    assert (loss["x"][0], loss["x"][loss["y"].index(99)], loss["x"][-1]) == (0, 54_321, 99_999)


def test_endless_new_names_are_left_out(plots_of):
    plots = plots_of("".join(f'{{"metric{n}": 1}}\n' for n in range(1000)))
    assert (len(plots["curves"]), plots["truncated"]) == (MAX_CURVES, True)


@given(st.lists(st.integers(1, 1500), min_size=1, max_size=5), st.integers(0, 99))
def test_a_curve_does_not_depend_on_how_its_points_arrive(batches, seed):
    values = Random(seed).sample(range(10**6), sum(batches))
    whole, pieces, start = Curve(), Curve(), 0
    whole.extend(list(range(len(values))), values)
    for size in batches:
        pieces.extend(list(range(start, start + size)), values[start : start + size])
        start += size
    assert pieces.plot() == whole.plot()
    assert {min(values), max(values), values[0], values[-1]} <= set(whole.plot()["y"])


def test_a_file_that_was_started_afresh_is_plotted_afresh(plots_of, finished):
    plots_of('{"loss": 3}\n{"loss": 2}\n')
    finished[1].write_bytes(b"")
    assert plots_of('{"loss": 9}\n')["curves"]["loss"]["y"] == [9]
