/* The fallback: times nodes through the scheduler's eval callback, which is a public interface. */
#pragma once

#include "round.h"

typedef int sched_function(ggml_sched *sched, ggml_cgraph *graph);

/* Computes the graph, and returns ggml's status. The program's own callback is still called. */
int time_by_callback(struct round *round, ggml_sched *sched, ggml_cgraph *graph,
                     sched_function *compute);
