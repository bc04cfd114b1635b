#include "table.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "spool.h"

static char destination[2 * PATH_MAX];
static bool is_stderr;

/* A node's times, summed over its threads. */
struct row {
    int64_t proc_ns, sync_ns;
    const char *note;
    bool has_run, is_fused;
};

__attribute__((constructor)) static void read_destination(void) {
    const char *name = getenv("GGML_GRAPH_PROFILE");
    if (!name || !*name || !strcmp(name, "0")) return;
    is_stderr = !strcmp(name, "stderr") || !strcmp(name, "1");
    char here[PATH_MAX]; /* The program may change its folder later. */
    bool is_relative = name[0] != '/' && getcwd(here, sizeof here);
    snprintf(destination, sizeof destination, "%s%s%s", is_relative ? here : "",
             is_relative ? "/" : "", name);
}

bool table_is_on(void) { return destination[0]; }

static void sum_rows(const struct round *round, struct row *rows) {
    for (size_t index = 0; index < round->sample_count; index++) {
        const struct sample *sample = &round->samples[index];
        struct row *row = &rows[sample->node];
        row->is_fused |= sample->state == FUSED;
        row->has_run |= sample->state != FUSED;
        row->proc_ns += sample->sync_ns - sample->start_ns;
        row->sync_ns += sample->end_ns - sample->sync_ns;
        if (sample->state == UNEXPLAINED) row->note = "unexplained";
        if (sample->backend > UNSEEN_BACKEND) row->note = round->facts.backends[sample->backend];
    }
}

struct cell {
    char text[1024];
};

static void append(struct cell *cell, const char *separator, int width, const char *text) {
    size_t used = strlen(cell->text);
    snprintf(cell->text + used, sizeof cell->text - used, "%s%*s", used ? separator : "", width,
             text);
}

static void append_tensor(struct cell *dims, struct cell *types, const ggml_tensor *tensor,
                          bool is_result) {
    const int64_t *shape = tensor_shape(tensor);
    char text[96];
    snprintf(text, sizeof text, "%" PRId64 ":%" PRId64 ":%" PRId64 ":%" PRId64, shape[0], shape[1],
             shape[2], shape[3]);
    append(dims, is_result ? " -> " : " x ", is_result ? 12 : 0, text);
    append(types, is_result ? " -> " : " x ", is_result ? 3 : 0,
           host.type_name(tensor_type(tensor)));
}

static void print_row(FILE *out, const char *prefix, int index, const ggml_tensor *node,
                      struct row row) {
    struct cell op, dims, types, name;
    dims.text[0] = types.text[0] = '\0';
    for (int source = 0; source < HOST_MAX_SOURCES; source++)
        if (tensor_source(node, source))
            append_tensor(&dims, &types, tensor_source(node, source), false);
    append_tensor(&dims, &types, node, true);

    const char *state = row.has_run ? "" : row.is_fused ? " (fused)" : " (skipped)";
    snprintf(op.text, sizeof op.text, "%s%s", host.op_desc(node), state);
    snprintf(name.text, sizeof name.text, row.note ? "%s [%s]" : "%s", host.get_name(node),
             row.note);
    for (char *letter = name.text; *letter; letter++) /* These would break the table. */
        if (*letter == '|' || (unsigned char)*letter < ' ') *letter = '_';

    fprintf(out, "%s| %04d | %10s | %10" PRId64 " | %10" PRId64 " | %10" PRId64
            " | %46s | %22s | %20s |\n", prefix, index, op.text, row.proc_ns,
            row.sync_ns, row.proc_ns + row.sync_ns, dims.text, types.text, name.text);
}

static void print_table(FILE *out, const struct round *round, const struct row *rows) {
    const char *prefix = is_stderr ? "ggml-profile:" : "";
    if (is_stderr) fputc('\n', out); /* The program may be in the middle of a line. */
    fprintf(out, "%s| node idx | op name | proc (nsec) | sync (nsec) | total (nsec) "
            "| op dims | op types | tensor name |\n", prefix);
    fprintf(out, "%s| -------: | :------ | ----------: | ----------: | -----------: "
            "| ------: | -------: | ----------: |\n", prefix);
    for (int node = 0; node < round->node_count; node++)
        print_row(out, prefix, node, round->nodes[node], rows[node]);
    if (!is_stderr) fputc('\n', out);
}

/* Appended in one piece, so that other threads' and processes' tables stay apart from it. */
static void deliver(const char *text, size_t size_bytes) {
    if (is_stderr) {
        fwrite(text, 1, size_bytes, stderr);
        return;
    }
    int file = open(destination, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    ssize_t written = file < 0 ? -1 : write(file, text, size_bytes);
    static atomic_bool is_said;
    if (written != (ssize_t)size_bytes && !atomic_exchange(&is_said, true))
        host_say("GGML_GRAPH_PROFILE: cannot write to %s (%s); name another file, or stderr",
                 destination, strerror(written < 0 ? errno : ENOSPC));
    if (file >= 0) close(file);
}

void table_print(const struct round *round) {
    if (!table_is_on()) return;
    char *text = NULL;
    size_t size_bytes = 0;
    struct row *rows = calloc(round->node_count, sizeof *rows);
    FILE *out = rows ? open_memstream(&text, &size_bytes) : NULL;
    if (out) {
        sum_rows(round, rows);
        print_table(out, round, rows);
    }
    if (out && !fclose(out))
        deliver(text, size_bytes);
    else
        spool_drop(round->sample_count);
    free(text);
    free(rows);
}
