/* `opscope dump` in llama.cpp: tensors go over a socket to opscope's process, which writes the run.
 *
 * Each graph has a connection of its own, so threads and forks need no care, and a program that
 * crashes loses nothing that it has sent. formats/ggml/dump_wire.py is the other end:
 *
 *   we send   a graph_header, and a tensor_entry for each node and then each leaf
 *   it sends  a byte for each of them: whether its values are wanted
 *   we send   a values_header and row-major values for each that is, and a last header with no index
 */
#pragma once

#include "host.h"

enum { DUMP_PARAMS = 16, DUMP_END = -1 };

struct graph_header {
    int32_t nodes, tensors, sequence;
    int32_t is_restored; /* The sequence's cache has been replaced since its last graph. */
    char architecture[64];
    char file[4096];
};

struct tensor_entry {
    char name[128], op[32], type[16];
    int64_t shape[HOST_DIMS];
    int32_t params[DUMP_PARAMS], sources[HOST_MAX_SOURCES];
};

struct values_header {
    int64_t index, size_bytes;
};

/* dump_graph.c: a graph's nodes and leaves, numbered. */
struct numbering {
    int nodes, count;
    size_t slot_mask;
    ggml_tensor **tensors;
    int *slots; /* A hash table of numbers plus one. */
};
bool number_graph(struct numbering *, ggml_cgraph *);
int number_of(const struct numbering *, const ggml_tensor *); /* or -1 */
void free_numbering(struct numbering *);
bool send_graph(int socket, const struct numbering *);

/* dump_caches.c */
void describe_sequence(struct graph_header *);

/* dump_values.c */
bool send_all(int socket, const void *data, size_t size);
bool send_values(int socket, int index, const ggml_tensor *);

/* dump_weights.c: weights are read from their file, since back ends repack theirs unreadably. */
struct weight_place {
    const char *file, *architecture;
    size_t offset;
};
bool find_weight(const ggml_tensor *, struct weight_place *);
bool is_weight(const ggml_tensor *);
