/* GGML_GRAPH_PROFILE: a Markdown table for each graph, with no Python involved. */
#pragma once

#include "round.h"

bool table_is_on(void);
void table_print(const struct round *round);
