#include "plan.h"

#include <stdatomic.h>
#include <string.h>

size_t ggml_type_size(int type);
int64_t ggml_blck_size(int type);

/* formats/ggml/spool.py reads these. Each node is followed by its result and then its sources. */
struct node_note {
    char op[28];
    int32_t source_count;
};

struct tensor_note {
    char name[128], dtype[16];
    int64_t shape[HOST_DIMS], bytes;
    uint64_t address;
};

static uint64_t mix(uint64_t hash, uint64_t value) {
    hash = (hash ^ value) * UINT64_C(0x9e3779b97f4a7c15);
    return hash ^ hash >> 32;
}

static uint64_t outline(const ggml_tensor *tensor) {
    const int64_t *shape = tensor_shape(tensor);
    uint64_t first = mix(mix((uintptr_t)tensor, shape[0]), shape[1]);
    return first + mix(mix(tensor_type(tensor), shape[2]), shape[3]);
}

static uint64_t hash_nodes(const struct round *round) {
    uint64_t hash = round->node_count;
    for (int index = 0; index < round->node_count; index++) {
        const ggml_tensor *node = round->nodes[index];
        /* ggml keeps a name in an array of at least 64 bytes, which starts out zeroed. */
        uint64_t name[3];
        memcpy(name, host.get_name(node), sizeof name);
        uint64_t own = mix(mix(mix(name[0], name[1]), name[2]), (uintptr_t)host.op_desc(node));
        for (int source = 0; source < HOST_MAX_SOURCES; source++)
            if (tensor_source(node, source)) own = mix(own, outline(tensor_source(node, source)));
        hash = mix(hash, own + outline(node));
    }
    return hash;
}

/* A scheduler is reset as it is made, and must be again before it takes another graph. */
static _Atomic uint64_t resets;

HOOK void ggml_backend_sched_reset(ggml_sched *sched) {
    resets++;
    REAL(ggml_backend_sched_reset)(sched);
}

/* llama.cpp reuses a graph from token to token, which spares reading all its nodes again. */
uint64_t plan_fingerprint(struct round *round) {
    uint64_t seen = resets;
    ggml_cgraph *graph = round->is_scheduled && seen ? round->graph : NULL;
    if (!graph || graph != round->last.graph || seen != round->last.resets)
        round->last.fingerprint = hash_nodes(round);
    round->last.graph = graph;
    round->last.resets = seen;
    return round->last.fingerprint;
}

/* Of its elements alone: ggml_nbytes would count the gaps in a strided view. */
static int64_t bytes_of(const ggml_tensor *tensor) {
    const int64_t *shape = tensor_shape(tensor);
    int64_t count = shape[0] * shape[1] * shape[2] * shape[3];
    int type = tensor_type(tensor);
    return count * (int64_t)REAL(ggml_type_size)(type) / REAL(ggml_blck_size)(type);
}

static void write_tensor(const ggml_tensor *tensor, FILE *out) {
    struct tensor_note note = {.bytes = bytes_of(tensor), .address = (uintptr_t)tensor};
    snprintf(note.name, sizeof note.name, "%s", host.get_name(tensor));
    snprintf(note.dtype, sizeof note.dtype, "%s", host.type_name(tensor_type(tensor)));
    memcpy(note.shape, tensor_shape(tensor), sizeof note.shape);
    fwrite(&note, sizeof note, 1, out);
}

void plan_write(const struct round *round, FILE *out) {
    for (int index = 0; index < round->node_count; index++) {
        const ggml_tensor *node = round->nodes[index];
        struct node_note note = {0};
        snprintf(note.op, sizeof note.op, "%s", host.op_desc(node));
        for (int source = 0; source < HOST_MAX_SOURCES; source++)
            note.source_count += tensor_source(node, source) != NULL;
        fwrite(&note, sizeof note, 1, out);
        write_tensor(node, out);
        for (int source = 0; source < HOST_MAX_SOURCES; source++)
            if (tensor_source(node, source)) write_tensor(tensor_source(node, source), out);
    }
}
