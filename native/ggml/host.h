/* The ggml of the program that we are preloaded into, reached without its headers.
 *
 * Each preload library (see CMakeLists.txt) has its own copy of this, and its own hooks.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Marks a function that stands in for the program's own of the same name. */
#define HOOK __attribute__((visibility("default")))

/* The function that `hook` stands in for, looked up once. */
#define REAL(hook)                                                          \
    __extension__({                                                         \
        static void *real_;                                                 \
        void *found_ = __atomic_load_n(&real_, __ATOMIC_ACQUIRE);           \
        if (!found_) {                                                      \
            found_ = host_require(#hook);                                   \
            __atomic_store_n(&real_, found_, __ATOMIC_RELEASE);             \
        }                                                                   \
        (__typeof__(&hook))found_;                                          \
    })

enum { HOST_DIMS = 4, HOST_MAX_SOURCES = 10 };

typedef struct ggml_tensor ggml_tensor;
typedef struct ggml_cgraph ggml_cgraph;
typedef struct ggml_context ggml_context;
typedef struct ggml_backend ggml_backend;
typedef struct ggml_backend_sched ggml_sched;
typedef bool (*ggml_eval_callback)(ggml_tensor *tensor, bool ask, void *data);

struct ggml_init_params {
    size_t mem_size;
    void *mem_buffer;
    bool no_alloc;
};

/* Public functions of ggml, less their "ggml_", and where its tensors keep their fields. */
extern struct host {
    ggml_context *(*init)(struct ggml_init_params);
    void (*free)(ggml_context *);
    ggml_tensor *(*new_tensor_4d)(ggml_context *, int type, int64_t, int64_t, int64_t, int64_t);
    ggml_tensor *(*add)(ggml_context *, ggml_tensor *, ggml_tensor *);
    size_t (*tensor_overhead)(void);
    int (*graph_n_nodes)(ggml_cgraph *);
    ggml_tensor *(*graph_node)(ggml_cgraph *, int);
    const char *(*get_name)(const ggml_tensor *);
    const char *(*op_desc)(const ggml_tensor *);
    const char *(*type_name)(int type);
    size_t (*nbytes)(const ggml_tensor *);
    size_t type_offset, shape_offset, strides_offset, sources_offset;
} host;

/* The program's own symbol of this name, even in a library loaded RTLD_LOCAL; or NULL. */
void *host_find(const char *name);

/* The same, for a hook that has been called and so cannot go on without it. */
void *host_require(const char *name);

/* Fills `host` on the first call, which must come from a hook, when ggml is sure to be loaded.
 * If this ggml cannot be read, it says why, once, and returns false. */
bool host_ready(void);

/* One line on stderr, after "opscope: ". */
__attribute__((format(printf, 1, 2))) void host_say(const char *format, ...);

static inline int tensor_type(const ggml_tensor *tensor) {
    return *(const int *)((const char *)tensor + host.type_offset);
}

/* ggml's `ne`: HOST_DIMS sizes, the innermost first. */
static inline const int64_t *tensor_shape(const ggml_tensor *tensor) {
    return (const int64_t *)((const char *)tensor + host.shape_offset);
}

/* ggml's `nb`, in bytes. */
static inline const size_t *tensor_strides(const ggml_tensor *tensor) {
    return (const size_t *)((const char *)tensor + host.strides_offset);
}

/* Any of the HOST_MAX_SOURCES may be NULL, even before one that is not. */
static inline ggml_tensor *tensor_source(const ggml_tensor *tensor, int index) {
    return ((ggml_tensor *const *)((const char *)tensor + host.sources_offset))[index];
}
