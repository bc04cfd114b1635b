#include "backends.h"

#include <stdatomic.h>
#include <string.h>

#include "spool.h"

/* Declared for their types. They are reached through REAL, and never linked. */
const char *ggml_backend_name(ggml_backend *backend);
void ggml_backend_synchronize(ggml_backend *backend);
ggml_cgraph *ggml_new_graph_custom(ggml_context *context, size_t size, bool has_gradients);
void ggml_graph_clear(ggml_cgraph *graph);
void ggml_graph_add_node(ggml_cgraph *graph, ggml_tensor *node);

const char *backend_name(ggml_backend *backend) { return REAL(ggml_backend_name)(backend); }

void book_whole(struct round *round, ggml_cgraph *part, int backend, int64_t start_ns,
                int64_t end_ns) {
    int booked = 0;
    for (int index = 0; index < host.graph_n_nodes(part); index++) {
        ggml_tensor *tensor = host.graph_node(part, index);
        int node = is_view(tensor) ? -1 : round_find(round, tensor, round->next_node + index);
        if (node < 0) continue;
        if (booked++)
            round_add(round, (struct sample){.node = node, .state = FUSED, .backend = backend});
        else
            round_add_serial(round, node, backend, start_ns, end_ns);
    }
    static atomic_bool is_said;
    if (booked > 1 && !atomic_exchange(&is_said, true))
        spool_notice("the back end \"%s\" is timed a whole part of the graph at once, under the "
                     "part's first node; %s", round->facts.backends[backend],
                     backend == UNSEEN_BACKEND
                         ? "only graphs that go through ggml's scheduler have an eval callback"
                         : "set OPSCOPE_GGML_TIMING=callback to time each node");
}

/* BLAS takes its nodes one by one anyway, so handing them over singly changes no result. */
static int time_singly(struct round *round, ggml_backend *backend, ggml_cgraph *part,
                       compute_function *compute, ggml_context *context) {
    ggml_cgraph *single = REAL(ggml_new_graph_custom)(context, 1, false);
    int number = round_backend(round, backend_name(backend)), status = 0;
    for (int index = 0; index < host.graph_n_nodes(part) && !status; index++) {
        ggml_tensor *tensor = host.graph_node(part, index);
        if (is_view(tensor)) continue;
        REAL(ggml_graph_clear)(single);
        REAL(ggml_graph_add_node)(single, tensor);
        int64_t start_ns = now_ns();
        status = compute(backend, single);
        int64_t end_ns = now_ns();
        int node = round_find(round, tensor, round->next_node + index);
        if (node >= 0) round_add_serial(round, node, number, start_ns, end_ns);
    }
    return status;
}

int time_backend(struct round *round, ggml_backend *backend, ggml_cgraph *part,
                 compute_function *compute) {
    const char *name = backend_name(backend);
    _Alignas(64) char memory[4096];
    struct ggml_init_params room = {sizeof memory, memory, true};
    ggml_context *context = strcmp(name, "BLAS") ? NULL : host.init(room);
    if (context) {
        int status = time_singly(round, backend, part, compute, context);
        host.free(context);
        return status;
    }
    int64_t start_ns = now_ns();
    int status = compute(backend, part);
    REAL(ggml_backend_synchronize)(backend);
    book_whole(round, part, round_backend(round, name), start_ns, now_ns());
    return status;
}
