/* Notes where each tensor lies in the GGUF files that the program opens. */
#include "dump.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "llama.h"

typedef struct gguf_context gguf_context;
struct gguf_init_params {
    bool no_alloc;
    ggml_context **context;
};

HOOK gguf_context *gguf_init_from_file(const char *name, struct gguf_init_params);

enum { GGUF_TYPE_STRING = 8, NAME_SIZE = 128 };

struct stored_tensor {
    char name[NAME_SIZE];
    int type;
    size_t offset, size_bytes;
};

/* The newest first. They are never freed, so only the list's head needs the lock. */
static struct gguf_file {
    char *path;
    char architecture[64];
    pthread_t reader;
    _Atomic(const void *) model; /* NULL for an adapter, say. */
    struct gguf_file *next;
    int64_t count;
    struct stored_tensor tensors[];
} *files;
static pthread_mutex_t files_lock = PTHREAD_MUTEX_INITIALIZER;

static struct gguf_file *newest_file(void) {
    pthread_mutex_lock(&files_lock);
    struct gguf_file *file = files;
    pthread_mutex_unlock(&files_lock);
    return file;
}

static void note_file(const char *name, const gguf_context *gguf) {
#define FIND(result, function, ...)                                                      \
    result (*function)(const gguf_context *, ##__VA_ARGS__) = host_find("gguf_" #function); \
    if (!function) return;
    FIND(int64_t, get_n_tensors)
    FIND(size_t, get_data_offset)
    FIND(const char *, get_tensor_name, int64_t)
    FIND(int, get_tensor_type, int64_t)
    FIND(size_t, get_tensor_offset, int64_t)
    FIND(size_t, get_tensor_size, int64_t)
    FIND(int64_t, find_key, const char *)
    FIND(int, get_kv_type, int64_t)
    FIND(const char *, get_val_str, int64_t)
#undef FIND
    int64_t count = get_n_tensors(gguf);
    struct gguf_file *file = calloc(1, sizeof *file + (size_t)count * sizeof *file->tensors);
    if (!file || !(file->path = realpath(name, NULL))) {
        free(file);
        return;
    }
    file->count = count;
    file->reader = pthread_self();
    for (int64_t index = 0; index < count; index++) {
        struct stored_tensor *stored = &file->tensors[index];
        snprintf(stored->name, sizeof stored->name, "%s", get_tensor_name(gguf, index));
        stored->type = get_tensor_type(gguf, index);
        stored->offset = get_data_offset(gguf) + get_tensor_offset(gguf, index);
        stored->size_bytes = get_tensor_size(gguf, index);
    }
    int64_t key = find_key(gguf, "general.architecture");
    if (key >= 0 && get_kv_type(gguf, key) == GGUF_TYPE_STRING)
        snprintf(file->architecture, sizeof file->architecture, "%s", get_val_str(gguf, key));

    pthread_mutex_lock(&files_lock);
    /* Of a model that is split over files, only the first says what it is. */
    if (key < 0 && files) memcpy(file->architecture, files->architecture, sizeof file->architecture);
    file->next = files;
    files = file;
    pthread_mutex_unlock(&files_lock);
}

gguf_context *gguf_init_from_file(const char *name, struct gguf_init_params params) {
    gguf_context *gguf = REAL(gguf_init_from_file)(name, params);
    if (gguf && getenv("OPSCOPE_GGML_DUMP")) note_file(name, gguf);
    return gguf;
}

/* llama_model_params, which is passed by value, and is smaller than this in every version. */
struct model_params {
    void *fields[24];
};

/* Two models may have weights of the same name, type and size, as a draft and its target do. */
HOOK void *llama_model_load_from_file(const char *name, struct model_params params) {
    const struct gguf_file *before = newest_file();
    void *model = REAL(llama_model_load_from_file)(name, params);
    for (struct gguf_file *file = newest_file(); file != before; file = file->next)
        if (pthread_equal(file->reader, pthread_self())) file->model = model;
    return model;
}

/* The scheduler calls its copy of a tensor on another back end `CUDA0#name#0`. */
static void plain_name(const ggml_tensor *tensor, char name[NAME_SIZE]) {
    const char *whole = host.get_name(tensor), *mark = strchr(whole, '#');
    const char *start = mark ? mark + 1 : whole;
    snprintf(name, NAME_SIZE, "%.*s", (int)strcspn(start, "#"), start);
}

bool is_weight(const ggml_tensor *tensor) {
    char name[NAME_SIZE];
    plain_name(tensor, name);
    return strstr(name, ".weight") || strstr(name, ".bias");
}

bool find_weight(const ggml_tensor *tensor, struct weight_place *place) {
    char name[NAME_SIZE];
    plain_name(tensor, name);
    const void *model = llama_running_model();
    for (const struct gguf_file *file = newest_file(); file; file = file->next) {
        if (model && file->model && file->model != model) continue;
        for (int64_t index = 0; index < file->count; index++) {
            const struct stored_tensor *stored = &file->tensors[index];
            if (strcmp(stored->name, name) || stored->type != tensor_type(tensor) ||
                stored->size_bytes != host.nbytes(tensor))
                continue;
            *place = (struct weight_place){file->path, file->architecture, stored->offset};
            return true;
        }
    }
    return false;
}
