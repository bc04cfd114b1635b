"""The smallest file of each binary format, packed without the code that reads it."""

import io
import struct

import numpy as np
import safetensors.numpy

_VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)
_NAMED = {"layers.0.input": _VALUES, "layers.0/aten.mm#1@round=2": _VALUES.astype(np.float16)}

SAFETENSORS = safetensors.numpy.save(_NAMED)
ATB_BIN = (
    b"$Version=1.0\n$Object.Count=1\n$Object.Length=24\nformat=2\ndtype=0\ndims=2,3\n"
    b"$Object.data=0,24\n$End=1\n" + _VALUES.tobytes()
)


def _saved(save, *arrays, **named):
    save(stream := io.BytesIO(), *arrays, **named)
    return stream.getvalue()


NPY, NPZ = _saved(np.save, _VALUES), _saved(np.savez, **_NAMED)


def _spool():
    """native/ggml/spool.c: one graph of one product, a round of it, and a notice."""
    names = (b"Qcur-0", b"blk.0.attn_q.weight", b"attn_norm-0")
    tensors = (struct.pack("=128s16s4qqQ", name, b"f32", 4, 4, 1, 1, 64, 0) for name in names)
    plan = struct.pack("=i28si", 0, b"MUL_MAT", 2) + b"".join(tensors)
    facts = struct.pack("=4q6i512s", 100, 900, 5, 10**18, 0, 77, 1, 1, 0, 1, b"CPU")
    sample = struct.pack("=iHBB4q2I", 0, 0, 0, 0, 200, 700, 800, 0, 0, 0)
    records = enumerate([plan, facts + sample, b"a notice"], 1)
    frames = (struct.pack("=2I", kind, len(record)) + record for kind, record in records)
    return struct.pack("=3q", 77, 0, 0) + b"".join(frames)


SPOOL = _spool()


def graph_description(weights):
    """native/ggml/dump.h: a product with each of these weights in turn, and then the leaves."""

    def tensor(name, op=b"", sources=(-1, -1)):
        layout = "=128s32s16s4q64s10i"
        return struct.pack(layout, name, op, b"f32", 2, 2, 1, 1, b"", *sources, *[-1] * 8)

    count = len(weights)
    nodes = (tensor(b"node", b"MUL_MAT", (count + n, n - 1)) for n in range(count))
    return b"".join([*nodes, *map(tensor, weights)])
