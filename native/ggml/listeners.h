/* The eval callbacks that the program has set, which ggml has no way to ask for. */
#pragma once

#include "host.h"

struct listener {
    ggml_sched *sched;
    ggml_eval_callback callback; /* NULL if it has set none */
    void *data;
    struct listener *next;
};

struct listener listener_of(ggml_sched *sched);

/* Has the scheduler call this, while `listener_of` still gives the program's own. */
void listen_with(ggml_sched *sched, ggml_eval_callback callback, void *data);
