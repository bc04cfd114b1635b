#include "listeners.h"

#include <pthread.h>
#include <stdlib.h>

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

struct listener listener_of(ggml_sched *sched) {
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

void listen_with(ggml_sched *sched, ggml_eval_callback callback, void *data) {
    REAL(ggml_backend_sched_set_eval_callback)(sched, callback, data);
}
