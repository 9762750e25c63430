import errno
import json
import os
import stat
import threading

import pytest

from memtype._report.dump import files, launcher, writer
from tests.report.samples import dump

LAUNCHERS = {name for pair in launcher._VARIABLES for name in pair}


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    for name in LAUNCHERS:
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, (None, None)),
        ({"RANK": "3", "WORLD_SIZE": "8", "SLURM_PROCID": "1", "SLURM_NTASKS": "2"}, (3, 8)),
        ({"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_PROCID": "0"}, (2, 4)),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, (0, 2)),
        ({"SLURM_PROCID": "5", "SLURM_NTASKS": "6"}, (5, 6)),
        ({"RANK": "captain", "PMI_RANK": "1"}, (1, None)),
    ],
)
def test_rank_of_each_launcher(monkeypatch, environment, expected):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert launcher.placement() == expected


def test_fields(monkeypatch):
    assert writer.expand("/d/{rank}") == "/d/0"
    monkeypatch.setenv("RANK", "7")
    pid = os.getpid()
    assert writer.expand("/d/{HOST}/{rank}-{pid}") == f"/d/{os.uname().nodename}/7-{pid}"
    assert writer.expand("/d/{rank}.json", child=True) == f"/d/7.{pid}.json"
    assert writer.expand("/d/{pid}.json", child=True) == f"/d/{pid}.json"
    with pytest.raises(ValueError, match=r"\{rnak\}.*use \{pid\}"):
        writer.anchor("{rnak}.json")


def test_braces_in_the_name_of_an_existing_folder_are_no_field(tmp_path, monkeypatch):
    (folder := tmp_path / "{project}").mkdir()
    monkeypatch.chdir(folder)
    handed_down = writer.anchor("{rank}.json")  # as `memtype run` does for its program
    assert writer.expand(writer.anchor(handed_down)) == str(folder / "0.json")


def test_a_folder_gets_the_default_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert writer.anchor(".") == str(tmp_path / writer.DEFAULT_NAME)
    assert writer.anchor("new/") == str(tmp_path / "new" / writer.DEFAULT_NAME)


def test_a_reader_never_sees_a_part(tmp_path):
    path = tmp_path / "new" / "dump.json"
    texts = ["a" * 200_000, "b" * 100_000]
    files.replace(str(path), texts[0])
    busy = threading.Thread(
        target=lambda: [files.replace(str(path), texts[i % 2]) for i in range(100)]
    )
    busy.start()
    while busy.is_alive():
        assert path.read_text() in texts
    assert os.listdir(path.parent) == ["dump.json"]


def test_a_failed_write_keeps_the_old_dump(tmp_path):
    path = tmp_path / "dump.json"
    path.write_text("old")
    with pytest.raises(UnicodeEncodeError):
        files.replace(str(path), "\ud800")
    assert (os.listdir(tmp_path), path.read_text()) == (["dump.json"], "old")


def test_links_and_pipes_are_written_through(tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "real")
    files.replace(str(link), "text")
    assert link.is_symlink()
    assert (tmp_path / "real").read_text() == "text"
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="No such device"):
        files.replace(str(pipe), "nobody reads")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as end:
        files.replace(str(pipe), "text")
        assert end.read() == "text"
    assert stat.S_ISFIFO(pipe.stat().st_mode)


def test_the_id_of_a_run_is_the_innermost_launchers(monkeypatch):
    ids = [launcher.run()]
    for name, value in [
        ("SLURM_JOB_ID", "7"),  # a batch script may hold many runs
        ("SLURM_STEP_ID", "0"),
        ("TORCHELASTIC_RUN_ID", "none"),
        ("TORCHELASTIC_RUN_ID", "mine"),
    ]:
        monkeypatch.setenv(name, value)
        ids.append(launcher.run())
    assert [ids.index(each) for each in ids] == [0, 0, 2, 2, 4]


@pytest.mark.parametrize("hard_links", [True, False])
def test_processes_that_share_a_name_each_keep_one_file(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise OSError(errno.EPERM, "no hard links")

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    monkeypatch.setattr(files, "_STARTED", 0)
    memories = [{}, {}, {}]
    for tick in range(3):
        for rank, memory in enumerate(memories):
            monkeypatch.setattr(files, "_written", memory)
            writer.write(dump(rank, uptime=tick), str(tmp_path / "d.json"))
    found = [json.loads(path.read_text())["process"] for path in tmp_path.iterdir()]
    assert sorted((p["rank"], p["uptime"]) for p in found) == [(0, 2), (1, 2), (2, 2)]


def test_a_file_made_to_receive_the_dump_is_replaced(tmp_path):
    (tmp_path / "d.json").touch()
    writer.write(dump(), str(tmp_path / "d.json"))
    assert [path.read_text() for path in tmp_path.iterdir()] == [writer.as_json(dump())]
