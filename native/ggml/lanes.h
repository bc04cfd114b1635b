/* What each thread of the CPU back end did, heard at ggml's per-node calls and its barriers. */
#pragma once

#include "round.h"

/* A thread's time from one node's start to the barrier that closes it. */
struct stretch {
    int node;  /* -1 if a barrier came with no start before it */
    int fused; /* the node that was computed along with it, or -1 */
    int64_t start_ns, sync_ns, end_ns, inner_wait_ns;
    uint32_t inner_barriers;
};

/* One thread's stretches. Only that thread writes here, so it has cache lines of its own. */
struct lane {
    _Alignas(128) struct stretch *stretches;
    int count, capacity, dropped;
    int thread;
    bool is_closed; /* The last stretch has had its closing barrier. */
};

/* Listens to the threads that the caller is about to start on a part of its round's graph. */
void lanes_open(struct round *round, int64_t fork_ns);

/* Stops listening, and returns the lanes that were used, the caller's first. */
struct lane **lanes_close(struct round *round, int *count);

/* Whether the caller is inside a node, as when a custom op computes a graph of its own. */
bool lanes_are_open(const struct round *round);
