"""Predicts a ggml node's operations and moved bytes from its shapes and types."""

import math

from opscope.formats.ggml.spool import GraphNode, Tensor

VIEWS = frozenset({"NONE", "VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})
MATRIX_PRODUCTS = frozenset({"MUL_MAT", "MUL_MAT_ID"})
# Operations for each element of the result, an exponential or a root counting as one.
_PER_ELEMENT = {
    op: count
    for count, ops in {
        0: "CPY DUP CONT GET_ROWS SET_ROWS CONCAT REPEAT PAD IM2COL FILL",
        1: "ADD ADD1 ADD_ID SUB MUL DIV SCALE SQR SQRT LOG EXP SIN COS TANH RELU NEG ABS CLAMP",
        2: "REGLU",
        3: "RMS_NORM L2_NORM ROPE SIGMOID SILU",
        4: "SWIGLU",
        5: "NORM GROUP_NORM SOFT_MAX",
        8: "GELU GELU_ERF GELU_QUICK",
        9: "GEGLU GEGLU_ERF GEGLU_QUICK SWIGLU_OAI",
    }.items()
    for op in ops.split()
}


def flops_of(node: GraphNode) -> int | None:
    op, result, sources = node
    if op in VIEWS:
        return 0
    if op in MATRIX_PRODUCTS or op == "SSM_CONV":
        return 2 * sources[op == "SSM_CONV"].shape[0] * _count(result)
    if op == "OUT_PROD":
        return 2 * sources[0].shape[1] * _count(result)
    if op == "FLASH_ATTN_EXT":
        return 2 * sources[1].shape[1] * (_count(sources[0]) + _count(result))
    if op in ("SUM", "SUM_ROWS", "MEAN"):
        return _count(sources[0])
    return _PER_ELEMENT[op] * _count(result) if op in _PER_ELEMENT else None


def moved_bytes_of(node: GraphNode) -> int:
    op, result, sources = node
    if op in VIEWS or not _count(result):
        return 0
    if op == "GET_ROWS":
        return _part(sources[0], _count(result)) + sources[1].size_bytes + result.size_bytes
    if op == "SET_ROWS":
        return sources[0].size_bytes + sources[1].size_bytes + _part(result, _count(sources[0]))
    if op == "CPY":  # Its second source is its result.
        return sources[0].size_bytes + result.size_bytes
    if op == "MUL_MAT_ID":  # Only the chosen experts are read.
        experts, *others = sources
        read = _part(experts, math.prod(experts.shape[:2]) * _count(others[1]))
        return read + sum(tensor.size_bytes for tensor in (*others, result))
    return sum(tensor.size_bytes for tensor in (*sources, result))


def bytes_when_fused(node: GraphNode, before: GraphNode) -> int:
    """Return what it adds to the kernel that it joins, which never stores what they share."""
    is_chained = any(source.address == before.result.address for source in node.sources)
    return max(moved_bytes_of(node) - 2 * before.result.size_bytes * is_chained, 0)


def _count(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def _part(tensor: Tensor, count: int) -> int:
    """Return the bytes of `count` of its elements, or of all if it has fewer."""
    return tensor.size_bytes * min(count, _count(tensor)) // max(_count(tensor), 1)
