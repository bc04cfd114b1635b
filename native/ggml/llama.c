#include "llama.h"

#include <errno.h>
#include <string.h>

typedef struct llama_context llama_context;
const void *llama_get_model(const llama_context *context);

/* These fields have always begun llama_batch. It is passed by value, so `rest` carries along
 * whatever another version has after them. */
struct batch {
    int32_t n_tokens;
    int32_t *token;
    float *embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t *logits;
    void *rest[6];
};

static __thread struct call {
    llama_context *context;
    enum stage stage;
    int32_t tokens, sequence;
    bool is_probe;
} call;

static __thread bool is_warming_up;

/* For functions that not every version has. */
#define OPTIONAL(variable, name)                                 \
    do {                                                         \
        static __thread bool is_sought;                          \
        if (!is_sought) variable = host_find(name);              \
        is_sought = true;                                        \
    } while (0)

static bool is_bench(void) { return !strncmp(program_invocation_short_name, "llama-bench", 11); }

static int32_t sequence_of(const struct batch *batch, int token) {
    return batch->seq_id && batch->seq_id[token] ? batch->seq_id[token][0] : 0;
}

static bool is_first_token(llama_context *context, const struct batch *batch) {
    static __thread void *(*memory_of)(llama_context *);
    static __thread int32_t (*last_position)(void *memory, int32_t sequence);
    if (batch->pos) return batch->pos[0] == 0;
    OPTIONAL(memory_of, "llama_get_memory");
    OPTIONAL(last_position, "llama_memory_seq_pos_max");
    /* Only sequence 0 is safe to ask about: llama.cpp has yet to check the batch's own numbers. */
    return memory_of && last_position && !batch->seq_id && last_position(memory_of(context), 0) < 0;
}

/* Decoding adds one token to each of its sequences, however many a server has in the batch. */
static enum stage stage_of(llama_context *context, const struct batch *batch) {
    if (batch->n_tokens < 1) return UNKNOWN_STAGE;
    for (int token = 1; token < batch->n_tokens; token++)
        for (int earlier = 0; earlier < token; earlier++)
            if (sequence_of(batch, token) == sequence_of(batch, earlier)) return PREFILL;
    /* llama-bench's test of generation has no prompt. */
    return !is_bench() && is_first_token(context, batch) ? PREFILL : DECODE;
}

static int32_t common_sequence(const struct batch *batch) {
    for (int token = 1; token < batch->n_tokens; token++)
        if (sequence_of(batch, token) != sequence_of(batch, 0)) return SEVERAL_SEQUENCES;
    return batch->n_tokens > 0 ? sequence_of(batch, 0) : 0;
}

/* llama-cli and llama-server decode these as they start, to see what the cache can do. The
 * function that does so has been renamed, and is often linked in, so it cannot be hooked. */
static bool is_probe(const struct batch *batch) {
    return batch->n_tokens == 2 && batch->token && !batch->token[0] && !batch->token[1] &&
           !batch->pos;
}

static void end_call(struct call *outer) { call = *outer; }

HOOK int32_t llama_decode(llama_context *context, struct batch batch) {
    __attribute__((cleanup(end_call))) struct call outer = call;
    call = (struct call){context, stage_of(context, &batch), batch.n_tokens,
                         common_sequence(&batch), is_probe(&batch)};
    return REAL(llama_decode)(context, batch);
}

HOOK void llama_set_warmup(llama_context *context, bool is_on) {
    is_warming_up = is_on;
    REAL(llama_set_warmup)(context, is_on);
}

/* llama-bench does not announce its warm-up, which comes between attaching its threads and
 * clearing the cache for the first repetition. */
HOOK void llama_attach_threadpool(llama_context *context, void *pool, void *batch_pool) {
    is_warming_up |= is_bench();
    REAL(llama_attach_threadpool)(context, pool, batch_pool);
}

HOOK void llama_memory_clear(void *memory, bool clears_data) {
    is_warming_up &= !is_bench();
    REAL(llama_memory_clear)(memory, clears_data);
}

HOOK void llama_kv_self_clear(llama_context *context) {
    is_warming_up &= !is_bench();
    REAL(llama_kv_self_clear)(context);
}

enum stage llama_stage(void) { return call.stage; }

bool llama_is_warm_up(void) { return is_warming_up || call.is_probe; }

int32_t llama_sequence(void) { return call.sequence; }

const void *llama_running_model(void) {
    return call.context ? REAL(llama_get_model)(call.context) : NULL;
}

int llama_threads(void) {
    static __thread int32_t (*for_one)(llama_context *), (*for_many)(llama_context *);
    OPTIONAL(for_one, "llama_n_threads");
    OPTIONAL(for_many, "llama_n_threads_batch");
    int32_t (*threads)(llama_context *) = call.tokens > 1 ? for_many : for_one;
    return call.context && threads ? threads(call.context) : 0;
}
