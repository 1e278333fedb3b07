import os

import pytest

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.replica.working_directory import starting_folder


def make(folder, files):
    for name, content in (dict.fromkeys(files, "") if isinstance(files, list) else files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


@pytest.fixture
def unpack(tmp_path_factory):
    """Unpack a snapshot as a node does."""

    def on_node(taken):
        store = tmp_path_factory.mktemp("node")
        (store / "archive").write_bytes(taken.archive())
        starting_folder({"workspace": {"archive": f"{store}/archive", "copy": f"{store}/copy"}, "workdir": None})
        return store / "copy"

    return on_node


def files_in(folder):
    names = (str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())
    return {name for name in names if not name.endswith("ignore")}


def test_the_digest_follows_names_content_and_run_bits_only(tmp_path):
    one, two = (make(tmp_path / name, {"a.py": "1", "sub/b.py": "2"}) for name in ("one", "two"))
    os.utime(two / "a.py", (0, 0))
    (two / "a.py").chmod(0o600)
    make(two, ["__pycache__/a.pyc", ".git/HEAD"])
    digests = [snapshot(one).digest]
    assert snapshot(two).digest == digests[0]
    for change in (lambda a: a.write_text("3"), lambda a: a.chmod(0o755), lambda a: a.rename(a.with_name("c.py"))):
        change(one / "a.py")
        digests.append(snapshot(one).digest)
    assert len(set(digests)) == 4


def test_the_archive_is_the_folder_as_it_was_when_the_digest_was_taken(tmp_path, unpack):
    odd = ["sp ace/é\n.txt", "long/" * 40 + "name", os.fsdecode(b"latin\xe9")]
    make(tmp_path, {"run.sh": "before", **dict.fromkeys(odd, "")})
    (tmp_path / "run.sh").chmod(0o700)
    (tmp_path / "empty").mkdir()
    os.mkfifo(tmp_path / "pipe")
    taken = snapshot(tmp_path)
    (tmp_path / "run.sh").write_text("after")

    copy = unpack(taken)
    assert (copy / "run.sh").read_text() == "before"
    assert files_in(copy) == {"run.sh", *odd}
    assert [bool((copy / name).stat().st_mode & 0o100) for name in ("run.sh", odd[0])] == [True, False]
    assert (copy / "empty").is_dir()
    assert taken.archive() == taken.archive()


def test_ignore_files_apply_from_their_own_folder_and_torchxignore_has_the_last_word(tmp_path, unpack):
    kept = ["a.py", "keep.log", "generated.py", "src/data/loader.py", "src/deep/local.txt", "local.txt", "src/x.log"]
    gone = ["a.log", "data/big", "out/x", "src/out/y", "src/local.txt", "src/deep/m.ckpt", "notes.md"]
    make(tmp_path, [*kept, *gone])
    make(
        tmp_path,
        {
            ".gitignore": "\ufeff*.log\r\n!keep.log\r\nout/\r\ngenerated.py\r\n[broken\r\n!\r\n",
            ".torchxignore": "data  # the data set\n**/*.ckpt\n./notes.md\n!generated.py\n",
            "src/.gitignore": "/local.txt\n!x.log\n",
        },
    )
    assert files_in(unpack(snapshot(tmp_path))) == set(kept)


@pytest.mark.parametrize(("encoding", "line"), [("utf-16", 1), ("cp1252", 2)])
def test_an_ignore_file_that_is_not_utf8_is_refused_so_that_its_files_stay_at_home(tmp_path, encoding, line):
    make(tmp_path, {".torchxignore": ".env\ndonnées\n".encode(encoding), ".env": "TOKEN=1"})
    with pytest.raises(InvalidJob, match=rf"\.torchxignore, line {line}: .*save the file as UTF-8"):
        snapshot(tmp_path)


def test_the_repositorys_gitignore_applies_unless_it_ignores_the_workspace_itself(tmp_path, unpack):
    make(tmp_path, {".git/HEAD": "", ".gitignore": ".env\n/dags/trainer/runs\nbuild/\n"})
    make(tmp_path, ["dags/trainer/.env", "dags/trainer/runs/1", "dags/trainer/a.py", "build/b.py"])
    assert files_in(unpack(snapshot(tmp_path / "dags/trainer"))) == {"a.py"}
    assert files_in(unpack(snapshot(tmp_path / "build"))) == {"b.py"}


def test_links_still_lead_to_the_same_content_on_the_node(tmp_path, unpack):
    make(tmp_path, {"common/util.py": "shared", "data/set": "large", "work/src/a.py": "own"})
    work = tmp_path / "work"
    links = {"near": "src/a.py", "far": work / "src", "lib": "../common", "data": tmp_path / "data", "up": ".."}
    for name, target in {**links, "dangling": "../none", "self": "self"}.items():
        (work / name).symlink_to(target)
    (tmp_path / "link").symlink_to(work)

    copy = unpack(snapshot(tmp_path / "link"))
    assert [os.readlink(copy / name) for name in ("near", "far", "data")] == ["src/a.py", "src", f"{tmp_path}/data"]
    assert (copy / "lib/util.py").read_text() == "shared"
    assert os.readlink(copy / "dangling") == "../none"


def test_a_workspace_past_the_size_limit_is_refused_unread_naming_its_largest_files(tmp_path):
    make(tmp_path, {"a.py": "1", "runs/model.pt": ""})
    os.truncate(tmp_path / "runs/model.pt", 200 << 30)
    with pytest.raises(InvalidJob, match=r"limit is 512 MiB.*\.torchxignore.*runs/model\.pt \(200 GiB\), a\.py"):
        snapshot(tmp_path)


def test_a_workspace_of_too_many_files_names_where_they_are(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WORKSPACE_FILES", 5)
    with pytest.raises(InvalidJob, match=r"more than 5 files.*Most are in venv"):
        snapshot(make(tmp_path, ["a.py", *(f"venv/{number}" for number in range(9))]))


@pytest.mark.parametrize(("name", "words"), [("missing", "does not exist"), ("a.py", "is a file")])
def test_a_workspace_must_be_a_folder(tmp_path, name, words):
    with pytest.raises(InvalidJob, match=f"{name}' {words}"):
        snapshot(make(tmp_path, ["a.py"]) / name)
