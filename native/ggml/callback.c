#include "callback.h"

#include "backends.h"
#include "listeners.h"
#include "llama.h"

ggml_backend *ggml_backend_sched_get_tensor_backend(ggml_sched *sched, ggml_tensor *node);

struct stopwatch {
    struct round *round;
    struct listener program;
    bool program_wants;
    int64_t start_ns;
};

/* The scheduler asks about a node just before it computes it, and shows it just afterwards. */
static bool hear_node(ggml_tensor *tensor, bool ask, void *data) {
    struct stopwatch *watch = data;
    struct listener *program = &watch->program;
    if (ask) {
        watch->program_wants = program->callback && program->callback(tensor, true, program->data);
        watch->start_ns = now_ns();
        return watch->program_wants || !is_view(tensor);
    }
    int64_t end_ns = now_ns();
    struct round *round = watch->round;
    int node = is_view(tensor) ? -1 : round_find(round, tensor, round->next_node);
    if (node >= 0) {
        ggml_backend *backend = REAL(ggml_backend_sched_get_tensor_backend)(program->sched, tensor);
        int number = backend ? round_backend(round, backend_name(backend)) : UNSEEN_BACKEND;
        round_add_serial(round, node, number, watch->start_ns, end_ns);
        round->next_node = node + 1;
    }
    return !watch->program_wants || program->callback(tensor, false, program->data);
}

static void restore(struct stopwatch *watch) {
    struct listener *program = &watch->program;
    listen_with(program->sched, program->callback, program->data);
}

int time_by_callback(struct round *round, ggml_sched *sched, ggml_cgraph *graph,
                     sched_function *compute) {
    __attribute__((cleanup(restore)))
    struct stopwatch watch = {.round = round, .program = listener_of(sched)};
    round->facts.threads = llama_threads();
    listen_with(sched, hear_node, &watch);
    return compute(sched, graph);
}
