/* The hooks: each graph that the scheduler computes is watched through its eval callback. */
#include "dump.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "listeners.h"
#include "llama.h"

/* One graph, while it is computed. */
struct watch {
    int socket;
    bool is_heard;
    struct numbering numbering;
    unsigned char *wanted;
    struct listener own;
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
        return !watch->own_wants_node || watch->own.callback(node, false, watch->own.data);
    }
    /* Leaves are read now: by the time the node is done, their memory may have been reused. */
    for (int slot = 0; slot < HOST_MAX_SOURCES; slot++) {
        int source = number_of(&watch->numbering, tensor_source(node, slot));
        if (source >= watch->numbering.nodes) send_if_wanted(watch, source);
    }
    watch->own_wants_node = watch->own.callback && watch->own.callback(node, true, watch->own.data);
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
    listen_with(watch->own.sched, watch->own.callback, watch->own.data);
    close(watch->socket);
    free_numbering(&watch->numbering);
    free(watch->wanted);
}

HOOK int ggml_backend_sched_graph_compute_async(ggml_sched *sched, ggml_cgraph *graph) {
    /* Once opscope has stopped listening, the program runs as if we were not there. */
    __attribute__((cleanup(end_watch))) struct watch watch = {
        .socket = !llama_is_warm_up() && host_ready() ? connect_to_opscope() : -1,
        .own = listener_of(sched),
    };
    watch.is_heard = watch.socket >= 0 && number_graph(&watch.numbering, graph) &&
                     send_graph(watch.socket, &watch.numbering) && receive_wishes(&watch);
    if (watch.is_heard) listen_with(sched, on_node, &watch);
    int status = REAL(ggml_backend_sched_graph_compute_async)(sched, graph);
    if (watch.is_heard && status == 0)
        send_all(watch.socket, &(struct values_header){DUMP_END, 0}, sizeof(struct values_header));
    return status;
}
