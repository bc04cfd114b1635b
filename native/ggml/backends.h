/* Time in back ends whose threads are out of sight: BLAS, or a GPU. */
#pragma once

#include "round.h"

typedef int compute_function(ggml_backend *backend, ggml_cgraph *graph);

const char *backend_name(ggml_backend *backend);

/* Computes a part of the round's graph, and returns ggml's status. */
int time_backend(struct round *round, ggml_backend *backend, ggml_cgraph *part,
                 compute_function *compute);

/* Books one time to the part's first node that has work to do, and marks the others as fused. */
void book_whole(struct round *round, ggml_cgraph *part, int backend, int64_t start_ns,
                int64_t end_ns);
