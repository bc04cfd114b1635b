#include "host.h"

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct host host;

enum { TYPE_F32 = 0, TYPE_I32 = 26 }; /* GGUF files fix these numbers. */

void host_say(const char *format, ...) {
    char text[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "opscope: %s\n", text);
}

struct library_query {
    int skip;
    char path[4096];
};

static int name_library(struct dl_phdr_info *library, size_t size, void *data) {
    (void)size;
    struct library_query *query = data;
    if (query->skip-- > 0) return 0;
    snprintf(query->path, sizeof query->path, "%s", library->dlpi_name);
    return 1;
}

static bool is_a_hook(void *symbol) {
    Dl_info place;
    return dladdr(symbol, &place) && strstr(place.dli_fname, "libopscope_ggml");
}

void *host_find(const char *name) {
    void *symbol = dlsym(RTLD_NEXT, name);
    /* One walk per library, since dlopen inside the walk could deadlock with another thread's. */
    for (int index = 0; !symbol; index++) {
        struct library_query query = {.skip = index};
        if (!dl_iterate_phdr(name_library, &query)) break;
        void *library = query.path[0] ? dlopen(query.path, RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (!library) continue;
        symbol = dlsym(library, name);
        if (symbol && is_a_hook(symbol)) symbol = NULL;
        if (!symbol) dlclose(library); /* Otherwise it stays loaded, as the address is kept. */
    }
    dlerror(); /* The program must not find our misses there. */
    return symbol;
}

void *host_require(const char *name) {
    void *symbol = host_find(name);
    if (!symbol) {
        host_say("the program called %s, which none of its libraries has", name);
        abort();
    }
    return symbol;
}

static bool find_functions(void) {
#define FIND(name)                                                                      \
    if (!(host.name = host_find("ggml_" #name))) {                                      \
        host_say("this ggml has no ggml_" #name ", so nothing is recorded; "            \
                 "use a newer build of llama.cpp");                                     \
        return false;                                                                   \
    }
    FIND(init)
    FIND(free)
    FIND(new_tensor_4d)
    FIND(add)
    FIND(tensor_overhead)
    FIND(graph_n_nodes)
    FIND(graph_node)
    FIND(get_name)
    FIND(op_desc)
    FIND(type_name)
    FIND(nbytes)
#undef FIND
    return true;
}

static bool locate(const ggml_tensor *tensor, const void *marker, size_t size, size_t *offset) {
    /* The overhead also counts a header of 32 bytes, which lies before the tensor. */
    for (*offset = 0; *offset + size + 32 <= host.tensor_overhead(); *offset += sizeof(int))
        if (!memcmp((const char *)tensor + *offset, marker, size)) return true;
    return false;
}

/* ggml has no accessors for these fields, so make tensors with known values and look for them. */
static bool probe_layout(void) {
    ggml_context *context = host.init((struct ggml_init_params){1 << 16, NULL, true});
    if (!context) return false;
    const int type = TYPE_I32;
    const int64_t shape[HOST_DIMS] = {3, 5, 7, 11};
    const size_t strides[HOST_DIMS] = {4, 4 * 3, 4 * 3 * 5, 4 * 3 * 5 * 7};
    ggml_tensor *marked = host.new_tensor_4d(context, type, 3, 5, 7, 11);
    ggml_tensor *sources[] = {host.new_tensor_4d(context, TYPE_F32, 1, 1, 1, 1),
                              host.new_tensor_4d(context, TYPE_F32, 1, 1, 1, 1)};
    ggml_tensor *sum = host.add(context, sources[0], sources[1]);
    bool found = locate(marked, &type, sizeof type, &host.type_offset) &&
                 locate(marked, shape, sizeof shape, &host.shape_offset) &&
                 locate(marked, strides, sizeof strides, &host.strides_offset) &&
                 locate(sum, sources, sizeof sources, &host.sources_offset);
    for (int index = 2; found && index < HOST_MAX_SOURCES; index++)
        found = !tensor_source(sum, index);
    host.free(context);
    if (!found)
        host_say("this ggml lays out its tensors in an unknown way, so nothing is recorded; "
                 "upgrade opscope");
    return found;
}

static bool is_ready;

static void prepare(void) { is_ready = find_functions() && probe_layout(); }

bool host_ready(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, prepare);
    return is_ready;
}
