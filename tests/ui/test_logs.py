import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.ui import logs
from tests.ui.streams import finished_stream

lines_of_any_length = st.lists(st.tuples(st.sampled_from([0, 1, 80, 30_000]), st.integers(1, 1500)), max_size=4).map(
    lambda runs: [f"{n}" * min(size, 1) + "x" * size for size, count in runs for n in range(count if size < 99 else 3)]
)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return finished_stream(tmp_path_factory.mktemp("root"), "combined")


@pytest.fixture(scope="module")
def log_of(finished):
    def write(data):
        finished[1].write_bytes(data.encode() if isinstance(data, str) else data)
        return finished[0]

    return write


@given(lines=lines_of_any_length)
def test_paging_either_way_shows_every_line_once(log_of, lines):
    log = log_of("".join(f"{line}\n" for line in lines))
    window = logs.newest(log, 0)
    backwards, size = window["lines"], window["size"]
    while window["start"]:
        window = logs.before(log, window["start"])
        backwards = window["lines"] + backwards
        assert len(window["lines"]) <= logs.MAX_LINES
    forwards, offset = [], 0
    while offset < size:
        window = logs.after(log, offset)
        forwards, offset = forwards + window["lines"], window["end"]
    assert backwards == forwards == lines


def test_an_unfinished_line_is_shown_apart_and_read_again(log_of):
    first = logs.newest(log_of("done\n 10%\r 20%"), 0)
    assert (first["lines"], first["unfinished"]) == (["done"], " 20%")
    second = logs.newest(log_of("done\n 10%\r 20%\r100%\r\n"), first["end"])
    assert (second["lines"], second["unfinished"]) == (["100%"], "")


def test_a_line_longer_than_a_window_comes_in_pieces(log_of):
    log, offset, pieces = log_of("a" * 200_000 + "\nend\n"), 0, []
    while offset < 200_005:
        window = logs.after(log, offset)
        pieces, offset = pieces + window["lines"], window["end"]
    assert "".join(pieces) == "a" * 200_000 + "end"


def test_colours_and_broken_bytes_become_plain_text(log_of):
    assert logs.newest(log_of(b"\x1b[31mred\x1b[0m \xff\x00\n"), 0)["lines"] == ["red \ufffd\ufffd"]


def all_matches(log, text):
    found = logs.search(log, text, 0)
    matches = found["matches"]
    while found["end"] < found["size"]:
        found = logs.search(log, text, found["end"])
        matches += found["matches"]
    return matches


def test_search_finds_each_line_once_in_any_case_and_takes_no_pattern(log_of):
    lines = [f"{n} {'Loss.* loss.*' if n % 97 == 0 else 'loss is fine'} {'-' * 90}" for n in range(50_000)]
    log = log_of("\n".join(lines))
    matches = all_matches(log, "LOSS.*")
    assert [match["line"] for match in matches] == lines[::97]
    assert logs.after(log, matches[-1]["offset"])["lines"][0] == lines[::97][-1]


def test_search_looks_through_colour_codes_and_not_into_them(log_of):
    lines = [f"{n} loss \x1b[1;31m{n % 1000}\x1b[0m, done {'-' * 90}" for n in range(30_000)]
    log = log_of("\n".join(lines))
    matches = all_matches(log, "loss 999, done")
    assert [match["line"].split()[0] for match in matches] == [str(n) for n in range(999, 30_000, 1000)]
    assert logs.after(log, matches[-2]["offset"])["lines"][0] == matches[-2]["line"]
    assert all_matches(log, "31m") == []


@pytest.mark.parametrize("shift", [-6, -3, 0])
def test_search_finds_text_across_pages_of_one_endless_line(log_of, shift):
    (match,) = all_matches(log_of("x" * ((2 << 20) + shift) + "needle" + "x" * 100_000), "needle")
    assert "needle" in match["line"]
    assert len(match["line"]) < 1000


def test_a_gigabyte_is_followed_and_searched_in_flat_memory(finished):
    log, path = finished
    with path.open("wb") as file:
        file.seek(10**9)  # A hole, which takes no disk.
        file.write(b"\nthe last line\n")
    tracemalloc.start()
    try:
        assert logs.newest(log, 0)["lines"] == ["the last line"]
        assert logs.search(log, "last", 0)["end"] > 0
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()
