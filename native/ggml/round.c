#include "round.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "llama.h"
#include "spool.h"
#include "table.h"

__thread struct round *current_round;

/* Buffers are kept for the next round, so memory follows the largest graph, not the run. */
static struct round rounds[MAX_ROUNDS_AT_ONCE];
static atomic_bool is_taken[MAX_ROUNDS_AT_ONCE];

static bool list_nodes(struct round *round, ggml_cgraph *graph) {
    int count = host.graph_n_nodes(graph);
    if (count > round->node_capacity) {
        ggml_tensor **nodes = realloc(round->nodes, count * sizeof *nodes);
        if (!nodes) return false;
        round->nodes = nodes;
        round->node_capacity = count;
    }
    for (int node = 0; node < count; node++) round->nodes[node] = host.graph_node(graph, node);
    round->node_count = count;
    return true;
}

struct round *round_open(ggml_cgraph *graph) {
    for (int number = 0; number < MAX_ROUNDS_AT_ONCE; number++) {
        if (atomic_exchange(&is_taken[number], true)) continue;
        struct round *round = &rounds[number];
        if (!list_nodes(round, graph)) {
            is_taken[number] = false;
            break;
        }
        round->number = number;
        round->graph = graph;
        round->is_scheduled = false;
        round->next_node = 0;
        round->sample_count = 0;
        round->facts = (struct round_facts){
            .unix_ns = clock_ns(CLOCK_REALTIME),
            .caller = (int32_t)syscall(SYS_gettid),
            .stage = llama_stage(),
            .is_warm_up = llama_is_warm_up(),
            .backends = {[CPU_BACKEND] = "cpu", [UNSEEN_BACKEND] = "unseen"},
            .backend_count = 2,
        };
        round->facts.start_ns = now_ns();
        return current_round = round;
    }
    spool_drop(host.graph_n_nodes(graph));
    return NULL;
}

void round_close(struct round **closing) {
    struct round *round = *closing;
    if (!round) return;
    round->facts.end_ns = now_ns();
    if (round->node_count) {
        spool_write(round);
        table_print(round);
    }
    current_round = NULL;
    is_taken[round->number] = false;
}

void round_add(struct round *round, struct sample sample) {
    if (round->sample_count == round->sample_capacity) {
        size_t capacity = 2 * round->sample_capacity + 1024;
        struct sample *samples = realloc(round->samples, capacity * sizeof *samples);
        if (!samples) {
            spool_drop(1);
            return;
        }
        round->samples = samples;
        round->sample_capacity = capacity;
    }
    round->samples[round->sample_count++] = sample;
}

void round_add_serial(struct round *round, int node, int backend, int64_t start_ns,
                      int64_t end_ns) {
    round_add(round, (struct sample){.node = node, .backend = backend, .start_ns = start_ns,
                                     .sync_ns = end_ns, .end_ns = end_ns});
}

int round_backend(struct round *round, const char *name) {
    struct round_facts *facts = &round->facts;
    if (!strcmp(name, "CPU")) return UNSEEN_BACKEND;
    for (int backend = 0; backend < facts->backend_count; backend++)
        if (!strncmp(facts->backends[backend], name, BACKEND_NAME_BYTES - 1)) return backend;
    if (facts->backend_count == MAX_BACKENDS) return UNSEEN_BACKEND;
    snprintf(facts->backends[facts->backend_count], BACKEND_NAME_BYTES, "%s", name);
    return facts->backend_count++;
}

bool is_view(const ggml_tensor *node) {
    const char *op = host.op_desc(node);
    return !strcmp(op, "VIEW") || !strcmp(op, "RESHAPE") || !strcmp(op, "PERMUTE") ||
           !strcmp(op, "TRANSPOSE") || !strcmp(op, "NONE");
}

bool is_empty(const ggml_tensor *node) {
    const int64_t *shape = tensor_shape(node);
    return !(shape[0] && shape[1] && shape[2] && shape[3]);
}
