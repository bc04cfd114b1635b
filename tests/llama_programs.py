"""Runs llama.cpp's programs in ways that a busy machine cannot upset.

They print from a thread, which may still be behind as they exit, so their text proves nothing.
"""

import contextlib
import json
import signal
import socket
import struct
import subprocess
import sys
import time
import urllib.request

from gguf_models import llama_program


def saving(file):
    """Return the flags with which llama-completion ends by saving its tokens and its KV cache."""
    return ["--prompt-cache", str(file), "--prompt-cache-all"]


def saved_tokens(file):
    content = file.read_bytes()
    [count] = struct.unpack_from("=I", content, 8)
    return list(struct.unpack_from(f"={count}i", content, 12))


@contextlib.contextmanager
def serving(opscope_words, *flags):
    """Give a function that asks llama-server for a completion, and end with Ctrl-C."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "opscope", *opscope_words, "--", llama_program("llama-server")]
    command += ["-t", "1", "--host", "127.0.0.1", "--port", port, *flags]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, body=None):
        with opener.open(f"http://127.0.0.1:{port}/{path}", body, timeout=200) as reply:
            return json.load(reply)

    with subprocess.Popen(list(map(str, command)), start_new_session=True) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.1)
            yield lambda **body: ask("completion", json.dumps(body).encode())
        finally:
            server.send_signal(signal.SIGINT)
    assert server.returncode == 0
