#include "booking.h"

#include <stdatomic.h>

#include "spool.h"

/* The nodes that a lane passed without starting them, and its stretches meanwhile. */
struct gap {
    int first_node, end_node, stretches;
};

static struct gap gap_at(const struct round *round, const struct lane *lane, int index,
                         int first_node, int end_node) {
    int next = index;
    while (next < lane->count && lane->stretches[next].node < 0) next++;
    if (next < lane->count)
        return (struct gap){first_node, lane->stretches[next].node, next - index};
    /* After views, the barrier that ends the graph closes no node. */
    bool has_spare = is_view(round->nodes[end_node - 1]);
    return (struct gap){first_node, end_node, next - index - has_spare};
}

/* The node that the gap's first stretch belongs to, or -1. Empty nodes have a barrier and no
 * start. If they are too few for the stretches, a kernel that we have no hook for must have run;
 * otherwise the other nodes were ones that ggml chose not to compute. */
static int owner_in(const struct round *round, struct gap gap) {
    int first = -1, first_empty = -1, empty_count = 0;
    for (int node = gap.first_node; node < gap.end_node && gap.stretches; node++) {
        if (is_view(round->nodes[node])) continue;
        if (first < 0) first = node;
        if (is_empty(round->nodes[node]) && !empty_count++) first_empty = node;
    }
    return empty_count >= gap.stretches ? first_empty : first;
}

static void add_fused(struct round *round, const struct lane *lane, int node) {
    if (!lane->thread) round_add(round, (struct sample){.node = node, .state = FUSED});
}

static void flag_unexplained(const ggml_tensor *node) {
    static atomic_bool is_said;
    if (!atomic_exchange(&is_said, true))
        spool_notice("%s \"%s\" ran in a kernel that opscope has no hook for; such nodes are "
                     "timed from barrier to barrier, and those that follow count as fused",
                     host.op_desc(node), host.get_name(node));
}

/* Returns the first node that the kernel has not covered. */
static int cover_unexplained(struct round *round, const struct lane *lane, struct gap gap,
                             int owner) {
    flag_unexplained(round->nodes[owner]);
    if (gap.stretches > 1) return owner + 1;
    for (int node = owner + 1; node < gap.end_node; node++)
        if (!is_view(round->nodes[node])) add_fused(round, lane, node);
    return gap.end_node;
}

void book_lane(struct round *round, const struct lane *lane, int end_node, int64_t fork_ns) {
    int next_node = round->next_node;
    size_t previous = SIZE_MAX;
    for (int index = 0; index < lane->count; index++) {
        const struct stretch *stretch = &lane->stretches[index];
        int node = stretch->node, state = RAN;
        if (!stretch->sync_ns) continue; /* No barrier was heard, so it has no end. */
        if (node >= 0) {
            next_node = (stretch->fused > node ? stretch->fused : node) + 1;
            if (stretch->fused >= 0) add_fused(round, lane, stretch->fused);
        } else {
            struct gap gap = gap_at(round, lane, index, next_node, end_node);
            node = owner_in(round, gap);
            if (node < 0) { /* The thread was still waiting to get on from the node before. */
                if (previous < round->sample_count)
                    round->samples[previous].end_ns = stretch->end_ns;
                continue;
            }
            state = is_empty(round->nodes[node]) ? RAN : UNEXPLAINED;
            next_node = state == RAN ? node + 1 : cover_unexplained(round, lane, gap, node);
        }
        int64_t wake_ns = previous == SIZE_MAX ? stretch->start_ns - fork_ns : 0;
        previous = round->sample_count;
        round_add(round, (struct sample){
            .node = node,
            .thread = lane->thread,
            .state = state,
            .backend = CPU_BACKEND,
            .start_ns = stretch->start_ns,
            .sync_ns = stretch->sync_ns,
            .end_ns = stretch->end_ns,
            .inner_wait_ns = stretch->inner_wait_ns,
            .inner_barriers = stretch->inner_barriers,
            .wake_ns = wake_ns < UINT32_MAX ? wake_ns : UINT32_MAX,
        });
    }
}
