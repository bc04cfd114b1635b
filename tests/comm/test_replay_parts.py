"""The parts of a replay that need no ranks."""

import subprocess
import sys
import threading
from collections import deque

import pytest

from opscope.api.workloads.replaying import launch_size
from opscope.comm.building import build_job
from opscope.comm.generating.step import events_of_rank
from opscope.comm.predicting.network import bus_factor
from opscope.comm.replaying.agreement import Offer, check_offers, series_of
from opscope.comm.replaying.fitting import mirrored, scaled
from opscope.comm.replaying.runner import Progress
from opscope.comm.replaying.schedule import TRANSFER_LANE, actions_of
from opscope.comm.replaying.threads import ThreadRunner
from opscope.errors import InputError
from opscope.store.events import Event


def offers_of(events_by_rank):
    size = len(events_by_rank)
    return [Offer("here", 99, 1, series_of(e, r, size), []) for r, e in enumerate(events_by_rank)]


def collective(number, after, **fields):
    return Event("all_reduce", members="0-1", bytes=4, event=number, after=after)._replace(**fields)


@pytest.mark.parametrize("size", [2, 3, 6, 16])
@pytest.mark.parametrize("row", [4, 10])
def test_folded_and_scaled_ranks_still_match_up(row, size):
    source = events_of_rank(build_job({"suite_row": row, "num_layers": 2}), 0)
    folded = [[scaled(e, 0.001) for e in mirrored(source, 0, r, size)] for r in range(size)]
    check_offers("row", offers_of(folded), 1)
    assert {event.group for event in folded[0]} >= {"tp", "dp"}
    largest = [max(event.bytes or 0 for event in events) for events in (source, folded[0])]
    assert largest[1] == pytest.approx(largest[0] / 1000, rel=1e-3)


@pytest.mark.parametrize(
    ("other", "message"),
    [([], "are 1 calls and 0 calls"), ([collective(0, (), bytes=8)], "differ in kind or size")],
)
def test_ranks_that_would_hang_are_refused(other, message):
    with pytest.raises(InputError, match=message):
        check_offers("run", offers_of([[collective(0, ())], other]), 1)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("stages", "chunks"), [(2, 1), (2, 3), (3, 2), (4, 1), (4, 2)])
def test_a_pipeline_ends_if_a_rank_has_one_batch_open_at_a_time_as_nccl_has(
    stages, chunks, overlap
):
    flags = {"world_size": stages, "pipeline_model_parallel": stages, "virtual_stages": chunks}
    flags |= {"global_batch": 2 * stages, "num_layers": 24, "overlap_p2p_comm": overlap}
    job, queues = build_job(flags, lambda _: None), []
    for rank in range(stages):
        events = events_of_rank(job, rank)
        batches = (a.positions for a in actions_of(events) if a.lane == TRANSFER_LANE)
        queues.append(deque([(events[p].op, events[p].peer) for p in b] for b in batches))

    def next_message():
        for rank, queue in enumerate(queues):
            for op, peer in queue[0] if queue else ():
                if op == "send" and queues[peer] and ("recv", rank) in queues[peer][0]:
                    return (queue, ("send", peer)), (queues[peer], ("recv", rank))
        return None

    assert all(queues)
    while ends := next_message():
        for queue, transfer in ends:
            queue[0].remove(transfer)
            if not queue[0]:
                queue.popleft()
    assert not any(queues)


def test_aicbs_variables_count_machines_until_torchrun_sets_its_own(monkeypatch):
    flags = {"nnodes": 2, "nproc_per_node": 8}
    monkeypatch.delenv("LOCAL_RANK", raising=False)
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert launch_size(None, flags) == 16
    monkeypatch.setenv("LOCAL_RANK", "0")
    with pytest.raises(InputError, match="make 16 ranks, and torchrun launched 2"):
        launch_size(None, flags)


def test_a_rank_that_is_known_to_be_lost_is_not_waited_for():
    program = (
        "import os, time; from opscope.comm.replaying.launching import run_ranks\n"
        "main = lambda _: time.sleep(1e6) if os.environ['RANK'] == '1' else [1]\n"
        "print(run_ranks(2, main, 1e6, lambda lost: lost))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=200)
    assert done.stdout == b"[[1], None]\n"


def test_bus_factors_are_those_of_nccl_tests():
    ops = (
        "all_reduce",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "broadcast",
        "reduce",
        "send",
    )
    assert [bus_factor(op, 8) for op in ops] == [1.75, 0.875, 0.875, 0.875, 1, 1, 1]


def test_compute_runs_while_a_collective_that_it_does_not_need_is_under_way():
    computed, order = threading.Event(), []

    class Network:
        def collective(self, event):
            return lambda: self

        def wait(self):
            order.append("sent" if computed.wait(60) else "nothing overlapped")

    def kernel(event):
        return lambda: (order.append(event.name), computed.set())

    events = [
        collective(0, ()),
        collective(1, (0,)),
        Event("compute", name="beside", event=2),
        Event("compute", name="after", event=3, after=(1, 2)),
    ]
    ThreadRunner(events, Network(), kernel, Progress()).run()
    assert order == ["beside", "sent", "sent", "after"]
