/* A server keeps the caches of earlier prompts, and puts one back when it fits the next. The
 * tokens that a sequence has had before are then not the ones that it continues. */
#include "dump.h"

#include <stdatomic.h>

#include "llama.h"

enum { MAX_SEQUENCES = 256 };

static atomic_bool is_restored[MAX_SEQUENCES];

static void note_restored(int32_t sequence) {
    for (int32_t each = 0; each < MAX_SEQUENCES; each++)
        if (each == sequence || sequence < 0) is_restored[each] = true;
}

HOOK size_t llama_state_seq_set_data_ext(void *context, const uint8_t *state, size_t size,
                                         int32_t sequence, uint32_t flags) {
    note_restored(sequence);
    return REAL(llama_state_seq_set_data_ext)(context, state, size, sequence, flags);
}

HOOK size_t llama_state_seq_load_file(void *context, const char *file, int32_t sequence,
                                      int32_t *tokens, size_t capacity, size_t *count) {
    note_restored(sequence);
    return REAL(llama_state_seq_load_file)(context, file, sequence, tokens, capacity, count);
}

HOOK void llama_memory_seq_cp(void *memory, int32_t from, int32_t to, int32_t first, int32_t end) {
    note_restored(to);
    REAL(llama_memory_seq_cp)(memory, from, to, first, end);
}

void describe_sequence(struct graph_header *header) {
    int32_t sequence = header->sequence = llama_sequence();
    header->is_restored =
        sequence >= 0 && sequence < MAX_SEQUENCES && atomic_exchange(&is_restored[sequence], false);
}
