/* What llama.cpp knows about a graph, and ggml does not: why it is being computed. */
#pragma once

#include "round.h"

/* Fills in the stage of the graph that this thread is starting, and whether it is a warm-up. */
void llama_describe(struct round_facts *facts);

/* How many threads it was told to use for that graph, or 0. */
int llama_threads(void);
