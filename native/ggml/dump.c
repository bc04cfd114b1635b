/* The hooks: each graph that the scheduler computes is watched through its eval callback. */
#include "dump.h"

#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

struct llama_batch {
    int32_t n_tokens;
    int32_t *token;
    float *embd;
    int32_t *pos, *n_seq_id, **seq_id;
    int8_t *logits;
    void *rest[6]; /* It is passed by value, so this carries any fields that a version adds. */
};

HOOK void ggml_backend_sched_set_eval_callback(ggml_sched *, ggml_eval_callback, void *data);
HOOK int ggml_backend_sched_graph_compute_async(ggml_sched *, ggml_cgraph *);
HOOK void ggml_backend_sched_free(ggml_sched *);
HOOK int32_t llama_decode(void *context, struct llama_batch);
HOOK void llama_set_warmup(void *context, bool is_on);
HOOK void llama_attach_threadpool(void *context, void *pool, void *batch_pool);
HOOK void llama_memory_clear(void *memory, bool clears_data);

enum { SEVERAL_SEQUENCES = -1 };

static __thread bool is_warming_up;
static __thread int sequence;

void llama_set_warmup(void *context, bool is_on) {
    is_warming_up = is_on;
    REAL(llama_set_warmup)(context, is_on);
}

/* llama-bench does not announce its warm-up, which comes between attaching its threads and
 * clearing the cache for the first repetition. */
static bool is_bench(void) { return !strncmp(program_invocation_short_name, "llama-bench", 11); }

void llama_attach_threadpool(void *context, void *pool, void *batch_pool) {
    is_warming_up |= is_bench();
    REAL(llama_attach_threadpool)(context, pool, batch_pool);
}

void llama_memory_clear(void *memory, bool clears_data) {
    is_warming_up &= !is_bench();
    REAL(llama_memory_clear)(memory, clears_data);
}

int32_t llama_decode(void *context, struct llama_batch batch) {
    sequence = 0;
    for (int token = 0; batch.seq_id && token < batch.n_tokens && batch.seq_id[token]; token++) {
        int own = batch.seq_id[token][0];
        sequence = !token || own == sequence ? own : SEVERAL_SEQUENCES;
    }
    return REAL(llama_decode)(context, batch);
}

/* The program's own callbacks, for which ggml has no getter. */
static struct callback {
    ggml_sched *sched;
    ggml_eval_callback function;
    void *data;
    struct callback *next;
} *callbacks;
static pthread_mutex_t callbacks_lock = PTHREAD_MUTEX_INITIALIZER;

static struct callback **place_of(ggml_sched *sched) {
    struct callback **place = &callbacks;
    while (*place && (*place)->sched != sched) place = &(*place)->next;
    return place;
}

static void remember(ggml_sched *sched, ggml_eval_callback function, void *data) {
    pthread_mutex_lock(&callbacks_lock);
    struct callback **place = place_of(sched), *old = *place;
    if (old) *place = old->next;
    free(old);
    struct callback *entry = function ? malloc(sizeof *entry) : NULL;
    if (entry) {
        *entry = (struct callback){sched, function, data, callbacks};
        callbacks = entry;
    }
    pthread_mutex_unlock(&callbacks_lock);
}

static struct callback recall(ggml_sched *sched) {
    pthread_mutex_lock(&callbacks_lock);
    struct callback *found = *place_of(sched);
    struct callback own = found ? *found : (struct callback){.sched = sched};
    pthread_mutex_unlock(&callbacks_lock);
    return own;
}

void ggml_backend_sched_set_eval_callback(ggml_sched *sched, ggml_eval_callback function,
                                          void *data) {
    remember(sched, function, data);
    REAL(ggml_backend_sched_set_eval_callback)(sched, function, data);
}

void ggml_backend_sched_free(ggml_sched *sched) {
    remember(sched, NULL, NULL);
    REAL(ggml_backend_sched_free)(sched);
}

/* One graph, while it is computed. */
struct watch {
    int socket;
    bool is_heard;
    struct numbering numbering;
    unsigned char *wanted;
    struct callback own;
    bool own_wants_node;
};

static void send_if_wanted(struct watch *watch, int index) {
    if (index < 0 || !watch->is_heard || !watch->wanted[index]) return;
    watch->wanted[index] = false;
    watch->is_heard = send_values(watch->socket, index, watch->numbering.tensors[index]);
}

static bool on_node(ggml_tensor *node, bool ask, void *data) {
    struct watch *watch = data;
    int index = number_of(&watch->numbering, node);
    if (!ask) {
        send_if_wanted(watch, index);
        return !watch->own_wants_node || watch->own.function(node, false, watch->own.data);
    }
    /* Leaves are read now: by the time the node is done, their memory may have been reused. */
    for (int slot = 0; slot < HOST_MAX_SOURCES; slot++) {
        int source = number_of(&watch->numbering, tensor_source(node, slot));
        if (source >= watch->numbering.nodes) send_if_wanted(watch, source);
    }
    watch->own_wants_node = watch->own.function && watch->own.function(node, true, watch->own.data);
    return watch->own_wants_node || (index >= 0 && watch->is_heard && watch->wanted[index]);
}

static int connect_to_opscope(void) {
    const char *name = getenv("OPSCOPE_GGML_DUMP");
    if (!name) return -1;
    /* The path begins with a zero: it is in the abstract namespace, and leaves no file. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "%.100s", name);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + length);
    int connection = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0), failed;
    if (connection < 0) return -1;
    while ((failed = connect(connection, (struct sockaddr *)&address, size)) && errno == EINTR) {}
    if (failed) close(connection);
    return failed ? -1 : connection;
}

static bool receive_wishes(struct watch *watch) {
    size_t size = (size_t)watch->numbering.count;
    if (!(watch->wanted = malloc(size + 1))) return false;
    for (size_t done = 0; done < size;) {
        ssize_t got = recv(watch->socket, watch->wanted + done, size - done, 0);
        if (got == 0 || (got < 0 && errno != EINTR)) return false;
        if (got > 0) done += (size_t)got;
    }
    return true;
}

static void end_watch(struct watch *watch) {
    if (watch->socket < 0) return;
    REAL(ggml_backend_sched_set_eval_callback)(watch->own.sched, watch->own.function,
                                               watch->own.data);
    close(watch->socket);
    free_numbering(&watch->numbering);
    free(watch->wanted);
}

int ggml_backend_sched_graph_compute_async(ggml_sched *sched, ggml_cgraph *graph) {
    /* Once opscope has stopped listening, the program runs as if we were not there. */
    __attribute__((cleanup(end_watch))) struct watch watch = {
        .socket = !is_warming_up && host_ready() ? connect_to_opscope() : -1,
        .own = recall(sched),
    };
    watch.is_heard = watch.socket >= 0 && number_graph(&watch.numbering, graph) &&
                     send_graph(watch.socket, &watch.numbering, sequence) && receive_wishes(&watch);
    if (watch.is_heard) REAL(ggml_backend_sched_set_eval_callback)(sched, on_node, &watch);
    int status = REAL(ggml_backend_sched_graph_compute_async)(sched, graph);
    if (watch.is_heard && status == 0)
        send_all(watch.socket, &(struct values_header){DUMP_END, 0}, sizeof(struct values_header));
    return status;
}
