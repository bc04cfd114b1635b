/* The three ways in which a graph is computed, each of which may call the next: by the scheduler,
 * by one back end, or by the CPU's threads. The outermost opens the round. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "backends.h"
#include "booking.h"
#include "callback.h"
#include "spool.h"
#include "table.h"

#define CLOSING __attribute__((cleanup(round_close)))
#define CALLBACK_LIMITS "which sees no threads and undoes fusion"

enum method { OFF, HOOKS, CALLBACK };
static _Atomic enum method method;

static __thread bool is_on_trial;
static __thread int split_count;

/* Computes two nodes on one thread, and says whether both were heard from start to end. */
static bool hooks_work(void) {
    ggml_cgraph *(*new_graph)(ggml_context *, size_t, bool) = host_find("ggml_new_graph_custom");
    void (*expand)(ggml_cgraph *, ggml_tensor *) = host_find("ggml_build_forward_expand");
    int (*compute)(ggml_context *, ggml_cgraph *, int) = host_find("ggml_graph_compute_with_ctx");
    static _Alignas(64) char memory[1 << 16];
    ggml_context *context = host.init((struct ggml_init_params){sizeof memory, memory, false});
    if (!context) return false;
    int heard = 0;
    if (new_graph && expand && compute) {
        ggml_tensor *zero = host.new_tensor_4d(context, 0, 1, 1, 1, 1);
        ggml_cgraph *graph = new_graph(context, 8, false);
        expand(graph, host.add(context, host.add(context, zero, zero), zero));
        struct round *round = round_open(graph);
        is_on_trial = true;
        if (round) compute(context, graph, 1);
        is_on_trial = false;
        for (size_t index = 0; round && index < round->sample_count; index++)
            heard += round->samples[index].state == RAN && !round->samples[index].backend;
        if (round) round->node_count = 0;
        round_close(&round);
    }
    host.free(context);
    return heard == 2;
}

static void choose_method(void) {
    const char *wanted = getenv("OPSCOPE_GGML_TIMING");
    if (!(spool_is_on() || table_is_on()) || !host_ready()) return;
    if (wanted && !strcmp(wanted, "callback")) {
        spool_notice("OPSCOPE_GGML_TIMING=callback: nodes are timed through the eval callback, "
                     CALLBACK_LIMITS);
        method = CALLBACK;
        return;
    }
    if (wanted && *wanted && strcmp(wanted, "hooks"))
        spool_notice("OPSCOPE_GGML_TIMING is \"%s\", and can be hooks or callback; using hooks",
                     wanted);
    method = hooks_work() ? HOOKS : CALLBACK;
    if (method == CALLBACK)
        spool_notice("this build of ggml hides its calls per node; falling back to the eval "
                     "callback, " CALLBACK_LIMITS);
}

static enum method chosen_method(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (is_on_trial) return HOOKS;
    pthread_once(&once, choose_method);
    return method;
}

/* NULL if the graph is part of a round that is already open. */
static struct round *open_outermost(ggml_cgraph *graph) {
    return current_round ? NULL : round_open(graph);
}

/* Moves the round on to this part of its graph, and returns where the part ends; or 0 if it is
 * not to be timed. A graph that an op computes inside itself stays part of that op's time. */
static int enter_part(struct round *round, ggml_cgraph *part) {
    int count = host.graph_n_nodes(part);
    if (!round || !count || lanes_are_open(round)) return 0;
    int first = round_find(round, host.graph_node(part, 0), round->next_node);
    if (first < 0) return 0;
    round->next_node = first;
    return first + count < round->node_count ? first + count : round->node_count;
}

HOOK int ggml_graph_compute(ggml_cgraph *graph, void *plan) {
    __typeof__(&ggml_graph_compute) compute = REAL(ggml_graph_compute);
    enum method chosen = chosen_method();
    if (chosen == OFF || (chosen == CALLBACK && current_round)) return compute(graph, plan);
    CLOSING struct round *opened = open_outermost(graph);
    struct round *round = current_round;
    int end_node = enter_part(round, graph);
    if (!end_node) return compute(graph, plan);

    int64_t fork_ns = now_ns();
    if (chosen == CALLBACK) { /* Only a scheduler has a callback. */
        int status = compute(graph, plan);
        book_whole(round, graph, UNSEEN_BACKEND, fork_ns, now_ns());
        return status;
    }
    lanes_open(round, fork_ns);
    int status = compute(graph, plan), lane_count;
    int64_t joined_ns = now_ns();
    struct lane **lanes = lanes_close(round, &lane_count);
    for (int lane = 0; lane < lane_count; lane++) book_lane(round, lanes[lane], end_node, fork_ns);
    if (lane_count > round->facts.threads) round->facts.threads = lane_count;
    round->next_node = end_node;
    round->facts.overhead_ns += now_ns() - joined_ns;
    return status;
}

HOOK int ggml_backend_graph_compute_async(ggml_backend *backend, ggml_cgraph *graph) {
    compute_function *compute = REAL(ggml_backend_graph_compute_async);
    enum method chosen = chosen_method();
    split_count++;
    if (chosen == OFF || (chosen == CALLBACK && current_round)) return compute(backend, graph);
    CLOSING struct round *opened = open_outermost(graph);
    bool has_lanes = chosen == HOOKS && !strcmp(backend_name(backend), "CPU");
    if (has_lanes || !enter_part(current_round, graph)) return compute(backend, graph);
    return time_backend(current_round, backend, graph, compute);
}

HOOK int ggml_backend_sched_graph_compute_async(ggml_sched *sched, ggml_cgraph *graph) {
    sched_function *compute = REAL(ggml_backend_sched_graph_compute_async);
    enum method chosen = chosen_method();
    CLOSING struct round *round = chosen == OFF ? NULL : open_outermost(graph);
    if (!round) return compute(sched, graph);
    round->is_scheduled = true;
    if (chosen == CALLBACK) return time_by_callback(round, sched, graph, compute);

    split_count = 0;
    int status = compute(sched, graph);
    if (!status && !split_count && round->node_count) {
        spool_notice("this build of ggml hides its calls to back ends; falling back to the eval "
                     "callback, " CALLBACK_LIMITS);
        method = CALLBACK;
    }
    return status;
}
