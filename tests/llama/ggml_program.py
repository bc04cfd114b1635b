"""Small graphs on llama.cpp's own ggml, which ctypes loads RTLD_LOCAL: LIBRARY_FOLDER SCENE ..."""

import ctypes
import os
import resource
import signal
import sys
import threading
import time
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

WAIT_SECONDS = 0.5
cpu = ctypes.CDLL(str(Path(sys.argv[1], "libggml-cpu.so")))
Custom = ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int, c_int, c_void_p)


class Room(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


def call(name, *arguments):
    function = getattr(cpu, f"ggml_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


class Graph:
    def __init__(self, size=64):
        self.context = call("init", Room(size * 1024 + (1 << 20), None, False))
        self.graph = call("new_graph_custom", self.context, c_size_t(size), c_bool(False))
        self.callbacks = []

    def leaf(self, *shape):
        return call("new_tensor_2d", self.context, 0, *map(c_int64, shape))

    def node(self, name, op, *arguments):
        tensor = call("set_name", call(op, self.context, *arguments), c_char_p(name.encode()))
        call("build_forward_expand", self.graph, tensor)
        return tensor

    def custom(self, name, source, action):
        self.callbacks.append(Custom(lambda _, __, thread, *rest: action(thread)))
        return self.node(name, "map_custom1", source, self.callbacks[-1], -1, None)

    def compute(self, threads):
        call("graph_compute_with_ctx", self.context, self.graph, threads)


def chain(name, length):
    graph = Graph(length + 8)
    tensor = graph.leaf(4, 1)
    for _ in range(length):
        tensor = graph.node(name, "sqr", tensor)
    return graph


def awkward():
    """A planted wait, then empty nodes, a product with an inner barrier, and views at the end."""
    graph = Graph()
    square, nothing = graph.leaf(8, 8), graph.leaf(8, 0)
    both_started = threading.Barrier(2, timeout=60)

    def wait(thread):
        both_started.wait()
        time.sleep(WAIT_SECONDS * thread)

    slow = graph.custom("slow", square, wait)
    graph.node("empty", "sqr", nothing)
    graph.node("empty too", "sqr", nothing)
    product = graph.node("product", "mul_mat", slow, graph.leaf(8, 1))
    last = graph.node("last|one", "sqr", product)
    graph.node("view", "transpose", last)
    graph.compute(2)


def together():
    """Two graphs, each of which waits inside a node until the other is there too."""
    meeting = threading.Barrier(2, timeout=60)

    def work(name, length):
        graph = chain(name, length)
        graph.custom(name, graph.leaf(4, 1), lambda thread: thread and meeting.wait())
        for _ in range(3):
            graph.compute(2)

    workers = [threading.Thread(target=work, args=pair) for pair in (("left", 3), ("right", 6))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def forking():
    chain("before", 2).compute(1)
    if not (child := os.fork()):
        chain("child", 3).compute(1)
        os._exit(0)
    os.waitpid(child, 0)
    os.closerange(3, 256)
    with Path("own.txt").open("w") as own:  # It takes the number of the spool's descriptor.
        chain("after", 4).compute(1)
        own.write("mine")


def ending(name, whom):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.signal(signal.SIGINT, signal.SIG_DFL)

    def end(_):
        os.kill(0 if whom == "group" else os.getpid(), signal.Signals[name])
        time.sleep(60)

    graph = chain("whole", 5)
    graph.compute(1)
    graph.compute(1)
    graph.custom("fatal", graph.leaf(4, 1), end)
    graph.compute(1)


def many(rounds):
    graph = chain("link", 1000)
    for _ in range(int(rounds)):
        graph.compute(1)
    Path("peak.txt").write_text(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def impatient(run):
    """Leaves behind a process that presses Ctrl-C once opscope has begun to write the tables."""
    many(200)
    opscope = os.getppid()
    if not os.fork():
        deadline = time.monotonic() + 100
        while not Path(run, "ranks", "0.json").stat().st_size and time.monotonic() < deadline:
            time.sleep(0.002)
        os.kill(opscope, signal.SIGINT)


globals()[sys.argv[2]](*sys.argv[3:])
