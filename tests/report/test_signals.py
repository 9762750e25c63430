"""Signals that find the main thread stuck in C."""

import signal
import sys

import pytest

from tests.cli.command import running, until
from tests.report.test_triggers import WORK, calls, run

# Taking a mutex twice waits for ever, and no signal interrupts it. PyDLL keeps the GIL meanwhile.
STUCK = """
import ctypes
libc, mutex = ctypes.{}(None), ctypes.create_string_buffer(64)
work(2)
libc.pthread_mutex_lock(mutex)
print(flush=True)
libc.pthread_mutex_lock(mutex)
"""


def stuck(path, trigger, library="CDLL"):
    environment = {"MEMTYPE_STATS": str(path), "MEMTYPE_STATS_TRIGGER": trigger}
    return running([sys.executable, "-c", WORK + STUCK.format(library)], env=environment)


def wait_until_stuck(job):
    def asleep():
        with open(f"/proc/{job.pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] == "S"

    job.stdout.readline()
    until(asleep)


@pytest.mark.parametrize("trigger", ["exit", "timer:1h", "signal:TERM"])
def test_sigterm_dumps_and_ends_it(tmp_path, trigger):
    with stuck(tmp_path / "d.json", trigger) as job:
        wait_until_stuck(job)
        job.terminate()
        job.terminate()  # as from a launcher that signals the process and its group
        assert (job.wait(60), job.stderr.read()) == (-signal.SIGTERM, "")
    assert calls(tmp_path / "d.json") == 2


def test_another_signal_dumps_and_spares_it(tmp_path):
    with stuck(path := tmp_path / "d.json", "signal:USR1") as job:
        wait_until_stuck(job)
        for _ in range(2):
            job.send_signal(signal.SIGUSR1)
            until(path.exists)
            assert (calls(path), job.poll()) == (2, None)
            path.unlink()


@pytest.mark.slow
@pytest.mark.full
def test_sigterm_ends_it_even_if_it_keeps_the_gil(tmp_path):
    with stuck(tmp_path / "d.json", "exit", "PyDLL") as job:
        wait_until_stuck(job)
        job.terminate()
        assert job.wait(60) == -signal.SIGTERM
        assert "ends before its last dump" in job.stderr.read()


def test_the_programs_own_sigterm_handler_takes_over(tmp_path):
    code = """
        assert signal.signal(signal.SIGTERM, lambda *_: sys.exit(9)) == signal.SIG_DFL
        work(2); signal.raise_signal(signal.SIGTERM)
    """
    assert (run(code, tmp_path / "d.json").returncode, calls(tmp_path / "d.json")) == (9, 2)


def test_a_handler_that_is_replaced_and_restored_still_dumps(tmp_path):
    code = """
        signal.signal(signal.SIGTERM, signal.signal(signal.SIGTERM, print))
        work(2); signal.raise_signal(signal.SIGTERM)
    """
    done = run(code, tmp_path / "d.json", "signal:TERM")
    assert (done.returncode, calls(tmp_path / "d.json")) == (-signal.SIGTERM, 2)


def test_sigint_dumps_before_keyboard_interrupt(tmp_path):
    code = """
        try: work(2); signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt: os._exit(9)
    """
    done = run(code, tmp_path / "d.json", "signal:INT")
    assert (done.returncode, calls(tmp_path / "d.json")) == (9, 2)


def test_a_forked_child_ends_alone_with_its_own_dump(tmp_path):
    code = """
        work(2)
        if not (pid := os.fork()):
            work(3); signal.raise_signal(signal.SIGTERM); os._exit(0)
        print(pid, os.waitstatus_to_exitcode(os.wait()[1]))
    """
    pid, status = map(int, run(code, tmp_path / "d.json").stdout.split())
    assert status == -signal.SIGTERM
    assert (calls(tmp_path / "d.json"), calls(tmp_path / f"d.{pid}.json")) == (2, 3)


def test_sigterm_during_the_exit_dump_does_not_lose_it(tmp_path):
    code = """
        from memtype._report.dump import writer
        write = writer.write
        writer.write = lambda *args: (signal.raise_signal(signal.SIGTERM), write(*args))
        work(2)
    """
    done = run(code, tmp_path / "d.json")
    assert (done.returncode, done.stderr, calls(tmp_path / "d.json")) == (-signal.SIGTERM, "", 2)
