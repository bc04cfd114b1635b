/* Sends a tensor's values in row-major order, quantised ones as float32. */
#include "dump.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum { CHUNK_BYTES = 1 << 18 };

/* The start of ggml's `ggml_type_traits`. */
struct type_traits {
    const char *name;
    int64_t block_size, interleave;
    size_t block_bytes;
    bool is_quantised;
    void (*to_float)(const void *blocks, float *values, int64_t count);
};

static struct {
    const struct type_traits *(*traits)(int type);
    size_t (*type_size)(int type);
    void *(*data)(const ggml_tensor *);
    void (*get)(const ggml_tensor *, void *data, size_t offset, size_t size);
} ggml;

static void find_functions(void) {
    ggml.traits = host_find("ggml_get_type_traits");
    ggml.type_size = host_find("ggml_type_size");
    ggml.data = host_find("ggml_get_data");
    ggml.get = host_find("ggml_backend_tensor_get");
}

/* Returns NULL for a type that cannot be read, or a ggml whose traits are not as above. */
static const struct type_traits *traits_of(int type) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, find_functions);
    if (!ggml.traits || !ggml.type_size || !ggml.data || !ggml.get) return NULL;
    const struct type_traits *traits = ggml.traits(type);
    if (traits->name != host.type_name(type) || traits->block_bytes != ggml.type_size(type))
        return NULL;
    return traits->is_quantised && !traits->to_float ? NULL : traits;
}

bool send_all(int socket, const void *data, size_t size) {
    for (size_t done = 0; done < size;) {
        ssize_t sent = send(socket, (const char *)data + done, size - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR) return false;
        if (sent > 0) done += (size_t)sent;
    }
    return true;
}

static bool read_weight(const struct weight_place *place, char *bytes, size_t size) {
    int file = open(place->file, O_RDONLY | O_CLOEXEC);
    if (file < 0) return false;
    size_t done = 0;
    while (done < size) {
        ssize_t got = pread(file, bytes + done, size - done, (off_t)(place->offset + done));
        if (got == 0 || (got < 0 && errno != EINTR)) break;
        if (got > 0) done += (size_t)got;
    }
    close(file);
    return done == size;
}

/* All the bytes from its first element to its last, or NULL. */
static char *copy_of(const ggml_tensor *tensor) {
    size_t size = host.nbytes(tensor);
    char *bytes = size && ggml.data(tensor) ? malloc(size) : NULL;
    if (!bytes) return NULL;
    struct weight_place place;
    if (find_weight(tensor, &place)) {
        if (read_weight(&place, bytes, size)) return bytes;
    } else if (!is_weight(tensor) || !traits_of(tensor_type(tensor))->is_quantised) {
        ggml.get(tensor, bytes, 0, size);
        return bytes;
    }
    free(bytes);
    return NULL;
}

static void copy_row(const struct type_traits *type, const char *from, int64_t count, size_t stride,
                     char *to) {
    if (type->is_quantised)
        type->to_float(from, (float *)to, count);
    else if (stride == type->block_bytes)
        memcpy(to, from, (size_t)count * stride);
    else
        for (int64_t item = 0; item < count; item++)
            memcpy(to + item * type->block_bytes, from + item * stride, type->block_bytes);
}

/* One that cannot be read is left out; false means that nobody is listening. */
bool send_values(int socket, int index, const ggml_tensor *tensor) {
    const struct type_traits *type = traits_of(tensor_type(tensor));
    const int64_t *shape = tensor_shape(tensor);
    const size_t *strides = tensor_strides(tensor);
    if (!type || (type->is_quantised &&
                  (strides[0] != type->block_bytes || shape[0] % type->block_size)))
        return true;
    size_t row_bytes = (size_t)shape[0] * (type->is_quantised ? sizeof(float) : type->block_bytes);
    int64_t rows = shape[1] * shape[2] * shape[3];
    char *bytes = copy_of(tensor), *chunk = malloc(CHUNK_BYTES + row_bytes);

    bool is_heard = true;
    if (bytes && chunk) {
        struct values_header header = {index, rows * (int64_t)row_bytes};
        is_heard = send_all(socket, &header, sizeof header);
        size_t filled = 0;
        for (int64_t row = 0; row < rows && is_heard; row++) {
            size_t offset = row % shape[1] * strides[1] + row / shape[1] % shape[2] * strides[2] +
                            row / shape[1] / shape[2] * strides[3];
            copy_row(type, bytes + offset, shape[0], strides[0], chunk + filled);
            filled += row_bytes;
            if (filled < CHUNK_BYTES && row + 1 < rows) continue;
            is_heard = send_all(socket, chunk, filled);
            filled = 0;
        }
    }
    free(chunk);
    free(bytes);
    return is_heard;
}
