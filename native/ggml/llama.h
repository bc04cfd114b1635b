/* What llama.cpp knows about the graph that this thread is starting, and ggml does not. */
#pragma once

#include "host.h"

enum stage { UNKNOWN_STAGE, PREFILL, DECODE };
enum { SEVERAL_SEQUENCES = -1 };

enum stage llama_stage(void);

/* Whether llama.cpp computes it for its own sake, and not because the user asked. */
bool llama_is_warm_up(void);

/* The sequence that all of its batch's tokens belong to, or SEVERAL_SEQUENCES. */
int32_t llama_sequence(void);

/* NULL outside llama_decode. */
const void *llama_running_model(void);

/* How many threads it was told to use, or 0. */
int llama_threads(void);
