#include "callback.h"

#include <pthread.h>
#include <stdlib.h>

#include "backends.h"
#include "llama.h"

ggml_backend *ggml_backend_sched_get_tensor_backend(ggml_sched *sched, ggml_tensor *node);

/* A callback that the program has set. ggml has no way to ask for it. */
struct listener {
    ggml_sched *sched;
    ggml_eval_callback callback;
    void *data;
    struct listener *next;
};

static struct listener *listeners;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(ggml_sched *sched, ggml_eval_callback callback, void *data) {
    pthread_mutex_lock(&lock);
    struct listener **link = &listeners;
    while (*link && (*link)->sched != sched) link = &(*link)->next;
    struct listener *old = *link, *rest = old ? old->next : NULL;
    free(old);
    struct listener *new = callback ? malloc(sizeof *new) : NULL;
    if (new) *new = (struct listener){sched, callback, data, rest};
    *link = new ? new : rest;
    pthread_mutex_unlock(&lock);
}

static struct listener listener_of(ggml_sched *sched) {
    struct listener found = {.sched = sched};
    pthread_mutex_lock(&lock);
    for (struct listener *listener = listeners; listener; listener = listener->next)
        if (listener->sched == sched) found = *listener;
    pthread_mutex_unlock(&lock);
    return found;
}

HOOK void ggml_backend_sched_set_eval_callback(ggml_sched *sched, ggml_eval_callback callback,
                                               void *data) {
    remember(sched, callback, data);
    REAL(ggml_backend_sched_set_eval_callback)(sched, callback, data);
}

HOOK void ggml_backend_sched_free(ggml_sched *sched) {
    remember(sched, NULL, NULL);
    REAL(ggml_backend_sched_free)(sched);
}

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
    REAL(ggml_backend_sched_set_eval_callback)(program->sched, program->callback, program->data);
}

int time_by_callback(struct round *round, ggml_sched *sched, ggml_cgraph *graph,
                     sched_function *compute) {
    __attribute__((cleanup(restore)))
    struct stopwatch watch = {.round = round, .program = listener_of(sched)};
    round->facts.threads = llama_threads();
    REAL(ggml_backend_sched_set_eval_callback)(sched, hear_node, &watch);
    return compute(sched, graph);
}
