/* Turns the threads' stretches into samples, finding the nodes of those that had no start. */
#pragma once

#include "lanes.h"

/* The lane ran the round's nodes from `next_node` up to `end_node`, forked at `fork_ns`. */
void book_lane(struct round *round, const struct lane *lane, int end_node, int64_t fork_ns);
