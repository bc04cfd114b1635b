/* Numbers a graph's tensors, and describes them. */
#include "dump.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int *slot_of(const struct numbering *numbering, const ggml_tensor *tensor) {
    size_t slot = (size_t)(((uint64_t)(uintptr_t)tensor * 0x9E3779B97F4A7C15u) >> 32);
    for (;; slot++) {
        int *found = &numbering->slots[slot & numbering->slot_mask];
        if (!*found || numbering->tensors[*found - 1] == tensor) return found;
    }
}

int number_of(const struct numbering *numbering, const ggml_tensor *tensor) {
    return tensor ? *slot_of(numbering, tensor) - 1 : -1;
}

static void add(struct numbering *numbering, ggml_tensor *tensor) {
    int *slot = tensor ? slot_of(numbering, tensor) : NULL;
    if (!slot || *slot) return;
    numbering->tensors[numbering->count++] = tensor;
    *slot = numbering->count;
}

bool number_graph(struct numbering *numbering, ggml_cgraph *graph) {
    int nodes = host.graph_n_nodes(graph);
    size_t capacity = 2;
    while (capacity <= (size_t)nodes * (HOST_MAX_SOURCES + 1)) capacity *= 2;
    numbering->slot_mask = capacity - 1;
    numbering->tensors = malloc(capacity * sizeof *numbering->tensors);
    numbering->slots = calloc(capacity, sizeof *numbering->slots);
    if (!numbering->tensors || !numbering->slots) return false;

    for (int index = 0; index < nodes; index++) add(numbering, host.graph_node(graph, index));
    numbering->nodes = numbering->count;
    for (int index = 0; index < numbering->nodes; index++)
        for (int slot = 0; slot < HOST_MAX_SOURCES; slot++)
            add(numbering, tensor_source(numbering->tensors[index], slot));
    return true;
}

void free_numbering(struct numbering *numbering) {
    free(numbering->tensors);
    free(numbering->slots);
}

static size_t params_offset; /* 0 if it is not known */

/* As host.c does for the other fields: make a norm with a marked eps, and look for that. */
static void probe_params(void) {
    ggml_tensor *(*rms_norm)(ggml_context *, ggml_tensor *, float) = host_find("ggml_rms_norm");
    ggml_context *context = host.init((struct ggml_init_params){1 << 16, NULL, true});
    if (!context) return;
    const float eps = 0.123456f;
    const char *norm =
        rms_norm ? (char *)rms_norm(context, host.new_tensor_4d(context, 0, 1, 1, 1, 1), eps) : NULL;
    for (size_t at = 0; norm && at + DUMP_PARAMS * sizeof eps <= host.sources_offset; at += 4)
        if (!memcmp(norm + at, &eps, sizeof eps)) params_offset = at;
    host.free(context);
}

static void describe(const struct numbering *numbering, int index, struct tensor_entry *entry) {
    const ggml_tensor *tensor = numbering->tensors[index];
    bool is_node = index < numbering->nodes;
    snprintf(entry->name, sizeof entry->name, "%s", host.get_name(tensor));
    snprintf(entry->op, sizeof entry->op, "%s", is_node ? host.op_desc(tensor) : "");
    snprintf(entry->type, sizeof entry->type, "%s", host.type_name(tensor_type(tensor)));
    memcpy(entry->shape, tensor_shape(tensor), sizeof entry->shape);
    if (params_offset)
        memcpy(entry->params, (const char *)tensor + params_offset, sizeof entry->params);
    for (int slot = 0; slot < HOST_MAX_SOURCES; slot++)
        entry->sources[slot] = is_node ? number_of(numbering, tensor_source(tensor, slot)) : -1;
}

bool send_graph(int socket, const struct numbering *numbering) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, probe_params);

    struct graph_header header = {.nodes = numbering->nodes, .tensors = numbering->count};
    describe_sequence(&header);
    struct weight_place place;
    for (int index = numbering->nodes; index < numbering->count; index++) {
        if (!find_weight(numbering->tensors[index], &place)) continue;
        snprintf(header.architecture, sizeof header.architecture, "%s", place.architecture);
        snprintf(header.file, sizeof header.file, "%s", place.file);
        break;
    }
    struct tensor_entry *entries = calloc((size_t)numbering->count + 1, sizeof *entries);
    if (!entries) return false;
    for (int index = 0; index < numbering->count; index++)
        describe(numbering, index, &entries[index]);
    bool is_sent = send_all(socket, &header, sizeof header) &&
                   send_all(socket, entries, (size_t)numbering->count * sizeof *entries);
    free(entries);
    return is_sent;
}
