import multiprocessing
import os
import threading
import time
from types import SimpleNamespace

import pytest

from opscope.inputs import live as live_module
from opscope.inputs.document import read_document
from opscope.inputs.live import LiveFile

MISSING = ["missing"]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "config.json"


@pytest.fixture
def reports():
    return []


def parse(file):
    return read_document(file).value


@pytest.fixture
def live(file, reports):
    return LiveFile(file, parse, MISSING, reports.append)


@pytest.fixture
def clock(monkeypatch):
    """Time stands still, except when the test adds to `passed_s`."""
    start_s = time.time()
    fake = SimpleNamespace(passed_s=0.0)
    fake.monotonic = fake.time = lambda: start_s + fake.passed_s
    monkeypatch.setattr(live_module, "time", fake)
    return fake


def test_creation_edits_and_removal(file, live, reports):
    assert live.current() is MISSING
    file.write_text("[1]")
    first = live.current()
    assert first == [1]
    file.write_text("[1]")
    assert live.current() is first
    file.with_name("new").write_text("[2]")
    file.with_name("new").replace(file)
    assert live.current() == [2]
    file.unlink()
    assert live.current() is MISSING
    assert reports == []


def test_a_swapped_link(tmp_path, file, live):
    for number in (1, 2):
        (tmp_path / f"v{number}").write_text(f"[{number}]")
    for number in (1, 2, 1):
        (tmp_path / "link").symlink_to(f"v{number}")
        (tmp_path / "link").replace(file)
        assert live.current() == [number]


@pytest.mark.parametrize(("changed_ns", "later_s"), [(1_500, 0.004), (2_000_000_000, 1.9)])
def test_an_edit_that_leaves_size_and_times_alone(
    file, live, clock, monkeypatch, changed_ns, later_s
):
    stamp = live_module._Status(1, 1, 3, changed_ns, changed_ns)
    monkeypatch.setattr(live, "_stamp", lambda: stamp)
    file.write_text("[1]")
    assert live.current() == [1]
    clock.passed_s += later_s
    assert live.current() == [1]
    file.write_text("[2]")
    assert live.current() == [2]


def test_a_quiet_file_is_not_opened_and_a_backdated_edit_is_seen(file, live, clock, monkeypatch):
    file.write_text("[1]")
    first = live.current()
    time.sleep(0.02)  # for the file system's clock
    clock.passed_s += 3
    live.current()
    with monkeypatch.context() as patch:
        patch.setattr(live_module, "read_bytes", lambda *_: pytest.fail("opened"))
        assert live.current() is first
    before = file.stat()
    file.write_text("[2]")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert live.current() == [2]


def test_a_broken_edit_is_reported_once(file, live, reports):
    file.write_text("[1]")
    good = live.current()
    for text in ("[1,]", "[1,]", "[1]", "[1,]"):
        file.write_text(text)
        assert live.current() is good
        assert live.current() is good
    message = f'{file}:1: at ",]": JSON allows no comma after the last item; remove it'
    assert reports == [message, message]


def test_an_empty_file_is_reported_only_if_it_stays_so(file, live, reports, clock):
    file.write_text("[1]")
    good = live.current()
    file.write_text("")
    assert live.current() is good
    assert reports == []
    for _ in range(3):
        clock.passed_s += 1
        assert live.current() is good
    assert reports == [f"{file}: the file is empty; write the settings in it"]


def test_a_pipe_in_its_place_does_not_block(file, live, reports):
    os.mkfifo(file)
    assert live.current() is live.current() is MISSING
    assert reports == [f"{file}: this is a pipe or a device; save its content to a file"]


def test_faults_in_parse_and_report_stay_inside(file, reports):
    def report(message):
        reports.append(message)
        raise OSError

    file.write_text("[1]")
    assert LiveFile(file, lambda _: 1 / 0, MISSING, report).current() is MISSING
    assert reports == [f"{file}: cannot be read (ZeroDivisionError: division by zero)"]


def test_a_relative_path_outlives_a_change_of_folder(file, monkeypatch):
    monkeypatch.chdir(file.parent)
    live = LiveFile(file.relative_to(file.parent), parse, MISSING, print)
    file.write_text("[1]")
    monkeypatch.chdir(file.parent.parent)
    assert live.current() == [1]


def test_threads_that_read_during_saves_see_only_whole_values(file, live, reports):
    file.write_text("[0]")
    live.current()
    done = threading.Event()
    seen = [[], []]

    def poll(values):
        while not done.wait(0.0001):
            values.append(live.current()[0])

    threads = [threading.Thread(target=poll, args=(values,)) for values in seen]
    for thread in threads:
        thread.start()
    try:
        for number in range(100, 200):
            file.write_text(f"[{number}]")
            assert live.current() == [number]
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert all(values == sorted(values) for values in seen)
    assert reports == []


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_while_another_thread_is_reading(file):
    parent, inside, release = os.getpid(), threading.Event(), threading.Event()

    def slow_parse(file):
        if os.getpid() == parent:
            inside.set()
            release.wait()
        return parse(file)

    file.write_text("[7]")
    live = LiveFile(file, slow_parse, MISSING, print)
    reader = threading.Thread(target=live.current)
    reader.start()
    inside.wait()
    fork = multiprocessing.get_context("fork")
    child = fork.Process(target=lambda: os._exit(live.current()[0]), daemon=True)
    child.start()
    child.join(10)
    release.set()
    reader.join()
    assert child.exitcode == 7
