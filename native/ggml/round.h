/* A round: one graph, from its first node to its last, in whichever back ends it runs. */
#pragma once

#include <time.h>

#include "host.h"

enum { MAX_ROUNDS_AT_ONCE = 64, MAX_BACKENDS = 16, BACKEND_NAME_BYTES = 32 };

enum sample_state { RAN, FUSED, UNEXPLAINED };
/* The first two entries of `backends`: the CPU, with and without its threads in sight. */
enum { CPU_BACKEND, UNSEEN_BACKEND };

/* One thread's time in one node. formats/ggml/spool.py reads this struct and the next. */
struct sample {
    int32_t node;
    uint16_t thread;
    uint8_t state, backend;
    int64_t start_ns, sync_ns, end_ns, inner_wait_ns;
    uint32_t inner_barriers, wake_ns;
};

struct round_facts {
    int64_t start_ns, end_ns, overhead_ns, unix_ns;
    int32_t plan, caller, threads, stage, is_warm_up, backend_count;
    char backends[MAX_BACKENDS][BACKEND_NAME_BYTES];
};

struct round {
    int number; /* Below MAX_ROUNDS_AT_ONCE, and not shared with another round that is open. */
    struct round_facts facts;
    ggml_cgraph *graph;
    ggml_tensor **nodes;
    int node_count, node_capacity;
    int next_node; /* Where the last part of the graph ended. */
    bool is_scheduled;
    /* Outlasts the round, for plan.c to recognise the next. */
    struct {
        ggml_cgraph *graph;
        uint64_t resets, fingerprint;
    } last;
    struct sample *samples;
    size_t sample_count, sample_capacity;
};

/* This thread's open round, or NULL. */
extern __thread struct round *current_round;

/* NULL if there is no room, in which case the graph's events are counted as dropped. */
struct round *round_open(ggml_cgraph *graph);

/* Writes it out. It takes a pointer to be a cleanup, and does nothing to a NULL round. */
void round_close(struct round **round);

void round_add(struct round *round, struct sample sample);

/* Books a time to a node of a back end whose threads are out of sight. */
void round_add_serial(struct round *round, int node, int backend, int64_t start_ns, int64_t end_ns);

/* The number under which samples name this back end. */
int round_backend(struct round *round, const char *name);

/* A tensor's position in the graph, or -1. The search begins at `hint`. */
static inline int round_find(const struct round *round, const ggml_tensor *tensor, int hint) {
    for (int node = hint; node < round->node_count; node++)
        if (round->nodes[node] == tensor) return node;
    for (int node = 0; node < hint && node < round->node_count; node++)
        if (round->nodes[node] == tensor) return node;
    return -1;
}

/* Whether its op only renames memory, and so never has work to do. */
bool is_view(const ggml_tensor *node);
bool is_empty(const ggml_tensor *node);

static inline int64_t clock_ns(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

static inline int64_t now_ns(void) { return clock_ns(CLOCK_MONOTONIC); }
