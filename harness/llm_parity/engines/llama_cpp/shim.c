/* Preloaded into llama-server, it writes chosen tensors of each graph to files. It needs none of llama.cpp's headers.
 *
 * PARITY_TAPS names a file that is read anew for each graph. Without that file, nothing is changed. Its first line is a
 * folder, and each other line a tap: a rule of `find`, and a name. The folder gets N.bin with the values of tap N, and
 * log.jsonl with a line for each batch, each graph and each tensor.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SOURCES = 10, NAME = 64, PATH = 4096 };

/* ggml_tensor. `has_known_layout` checks this against the build's own functions before any pointer is followed. */
typedef struct Tensor {
    int type;
    void *buffer;
    int64_t shape[4];
    size_t strides[4];
    int op;
    int32_t parameters[16], flags;
    struct Tensor *sources[SOURCES], *viewed;
    size_t view_offset;
    void *data;
    char name[NAME];
} Tensor;

/* llama_batch. Some builds have more fields, which are passed on. */
typedef struct {
    int32_t count, *tokens;
    float *embeddings;
    int32_t *positions, *memberships, **sequences;
    int8_t *outputs;
    char others[32];
} Batch;

typedef struct {
    Tensor *node;
    /* What is written once the node has been computed. */
    Tensor *written;
    int place, origin;
} Tap;

typedef bool Callback(Tensor *, bool, void *);

#define NEXT(result, name, ...) ((result (*)(__VA_ARGS__)) dlsym(RTLD_NEXT, #name))

static struct {
    int (*node_count)(void *);
    Tensor *(*node)(void *, int);
    const char *(*name)(Tensor *), *(*operator)(Tensor *), *(*type_name)(int);
    size_t (*bytes)(Tensor *);
    int64_t (*elements)(Tensor *);
    void (*read)(Tensor *, void *, size_t, size_t);
    void (*set_callback)(void *, Callback *, void *);
} ggml;

static char folder[PATH];
static Tap *taps;
static int tap_count;

static bool has_ggml(void) {
    return (ggml.node_count = dlsym(RTLD_NEXT, "ggml_graph_n_nodes")) &&
           (ggml.node = dlsym(RTLD_NEXT, "ggml_graph_node")) && (ggml.name = dlsym(RTLD_NEXT, "ggml_get_name")) &&
           (ggml.operator = dlsym(RTLD_NEXT, "ggml_op_desc")) && (ggml.bytes = dlsym(RTLD_NEXT, "ggml_nbytes")) &&
           (ggml.type_name = dlsym(RTLD_NEXT, "ggml_type_name")) &&
           (ggml.elements = dlsym(RTLD_NEXT, "ggml_nelements")) &&
           (ggml.read = dlsym(RTLD_NEXT, "ggml_backend_tensor_get")) &&
           (ggml.set_callback = dlsym(RTLD_NEXT, "ggml_backend_sched_set_eval_callback"));
}

static bool has_known_layout(Tensor *tensor) {
    int64_t *shape = tensor->shape;
    return ggml.name(tensor) == (char *) tensor + offsetof(Tensor, name) &&
           ggml.elements(tensor) == shape[0] * shape[1] * shape[2] * shape[3];
}

/* Returns the file of taps with its first line read, or NULL where nothing is to be recorded. */
static FILE *open_taps(void) {
    const char *path = getenv("PARITY_TAPS");
    FILE *file = path ? fopen(path, "r") : NULL;
    if (file && fscanf(file, "%4000[^\n]", folder) != 1) {
        fclose(file);
        return NULL;
    }
    return file;
}

static FILE *open_in_folder(const char *name) {
    char path[2 * PATH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "ab");
}

static void log_line(const char *format, ...) {
    FILE *log = open_in_folder("log.jsonl");
    if (!log) return;
    va_list values;
    va_start(values, format);
    vfprintf(log, format, values);
    va_end(values);
    fputc('\n', log);
    fclose(log);
}

static bool is(Tensor *tensor, const char *operator) { return tensor && !strcmp(ggml.operator(tensor), operator); }

/* A copy on another device is called DEVICE#NAME#NUMBER. */
static void name_without_device(Tensor *tensor, char *name) {
    const char *mark = strchr(tensor->name, '#');
    snprintf(name, NAME, "%s", mark ? mark + 1 : tensor->name);
    name[strcspn(name, "#")] = 0;
}

static bool is_called(Tensor *tensor, const char *wanted) {
    char name[NAME];
    if (!tensor || !strstr(tensor->name, wanted)) return false;
    name_without_device(tensor, name);
    return !strcmp(name, wanted);
}

static Tensor *last_called(void *graph, const char *name) {
    for (int at = ggml.node_count(graph) - 1; at >= 0; at--)
        if (!strcmp(ggml.node(graph, at)->name, name)) return ggml.node(graph, at);
    return NULL;
}

static Tensor *first_user(void *graph, const char *weight) {
    for (int at = 0; at < ggml.node_count(graph); at++) {
        Tensor *node = ggml.node(graph, at);
        if (is_called(node->sources[0], weight) || is_called(node->sources[1], weight)) {
            if (!is(node, "RESHAPE") && !is(node, "VIEW")) return node;
        }
    }
    return NULL;
}

static Tensor *source_of(void *graph, Tensor *node, int which) {
    char name[NAME];
    Tensor *source = node ? node->sources[which] : NULL;
    if (!source || !strchr(source->name, '#')) return source;
    name_without_device(source, name);
    return last_called(graph, name);
}

static Tensor *beside_weight(void *graph, const char *weight) {
    Tensor *user = first_user(graph, weight);
    return source_of(graph, user, user && is_called(user->sources[0], weight));
}

static bool is_view_of(Tensor *tensor, const char *name) { return tensor && is_called(tensor->viewed, name); }

static Tensor *stored_in(void *graph, const char *cache) {
    for (int at = 0; at < ggml.node_count(graph); at++) {
        Tensor *node = ggml.node(graph, at);
        if (is_view_of(node, cache) && (is(node, "SET_ROWS") || is(node, "CPY"))) return source_of(graph, node, 0);
    }
    return NULL;
}

static Tensor *attending_to(void *graph, const char *keys) {
    for (int at = 0; at < ggml.node_count(graph); at++) {
        Tensor *node = ggml.node(graph, at);
        if (is_view_of(node->sources[1], keys) && is(node, "FLASH_ATTN_EXT")) return source_of(graph, node, 0);
        if (is_view_of(node->sources[0], keys) && is(node, "MUL_MAT")) return source_of(graph, node, 1);
    }
    return NULL;
}

/* Returns the tensor as it was computed, with a row for each token. A view that is only a part of another stays. */
static Tensor *before_reshaping(void *graph, Tensor *node) {
    while (is(node, "VIEW") || is(node, "RESHAPE") || is(node, "PERMUTE") || is(node, "TRANSPOSE") || is(node, "CONT")) {
        Tensor *source = source_of(graph, node, 0);
        if (!source || ggml.elements(source) != ggml.elements(node)) break;
        node = source;
    }
    return node;
}

static int place_of(void *graph, Tensor *node) {
    for (int at = 0; at < ggml.node_count(graph); at++)
        if (ggml.node(graph, at) == node) return at;
    return -1;
}

static Tap find(void *graph, const char *rule, const char *name) {
    Tensor *node = NULL;
    bool is_index = false;
    if (!strcmp(rule, "named")) {
        node = last_called(graph, name);
    } else if (!strcmp(rule, "stored")) { /* What is written into this cache. */
        node = before_reshaping(graph, stored_in(graph, name));
    } else if (!strcmp(rule, "queries")) { /* What attends to this cache. Some graphs scale it before the kernel. */
        node = before_reshaping(graph, attending_to(graph, name));
        node = is(node, "SCALE") ? source_of(graph, node, 0) : node;
    } else if (!strcmp(rule, "output")) { /* What is computed with this weight. */
        node = first_user(graph, name);
    } else if (!strcmp(rule, "input")) { /* What this matrix is given, unless that comes from a norm. */
        node = beside_weight(graph, name);
        node = is(node, "NORM") || is(node, "RMS_NORM") || is(node, "MUL") ? NULL : node;
    } else if (!strcmp(rule, "norm-input")) {
        node = beside_weight(graph, name);
        node = is(node, "NORM") || is(node, "RMS_NORM") ? source_of(graph, node, 0) : NULL;
    } else if (!strcmp(rule, "indexes")) { /* Those that this table is looked up with. */
        node = first_user(graph, name);
        is_index = true;
    } else if (!strcmp(rule, "operator") || !strcmp(rule, "positions")) { /* The first, or those that it is given. */
        for (int at = ggml.node_count(graph) - 1; at >= 0; at--)
            node = is(ggml.node(graph, at), name) ? ggml.node(graph, at) : node;
        is_index = !strcmp(rule, "positions");
    }
    if (!node) return (Tap){0};
    /* The last layer picks the rows that get logits. */
    int origin = is(node, "GET_ROWS") ? place_of(graph, source_of(graph, node, 0)) : -1, place = place_of(graph, node);
    return (Tap){node, is_index ? node->sources[1] : node, place, origin < 0 ? place : origin};
}

/* Writes the values as floats, in order and without the gaps that a view may have. This also copies from a GPU. */
static void write_tap(int number) {
    Tensor *tensor = taps[number].written;
    if (!tensor || !tensor->data || tensor->strides[0] != 4) return;
    const char *type = ggml.type_name(tensor->type);
    if (strcmp(type, "f32") && strcmp(type, "i32")) return;
    char name[NAME], *bytes = malloc(ggml.bytes(tensor) + 1);
    snprintf(name, sizeof name, "%d.bin", number);
    FILE *file = bytes ? open_in_folder(name) : NULL;
    if (file) {
        int64_t *shape = tensor->shape, rows = shape[0] ? ggml.elements(tensor) / shape[0] : 0;
        if (rows) ggml.read(tensor, bytes, 0, ggml.bytes(tensor));
        for (int64_t row = 0; row < rows; row++) {
            size_t *strides = tensor->strides, start = row % shape[1] * strides[1];
            start += row / shape[1] % shape[2] * strides[2] + row / shape[1] / shape[2] * strides[3];
            for (int64_t at = 0; *type == 'i' && at < shape[0]; at++)
                fwrite(&(float){((int32_t *) (bytes + start))[at]}, 4, 1, file);
            if (*type == 'f') fwrite(bytes + start, 4, shape[0], file);
        }
        fclose(file);
        log_line("{\"tap\": %d, \"place\": %d, \"origin\": %d, \"values\": %lld}", number, taps[number].place,
                 taps[number].origin, (long long) ggml.elements(tensor));
    }
    free(bytes);
}

/* Called first to ask whether a node is wanted, and then with its value. The graph is cut after each wanted node. */
static bool on_node(Tensor *node, bool is_asking, void *unused) {
    for (int number = 0; number < tap_count; number++) {
        if (taps[number].node != node) continue;
        if (is_asking) return true;
        write_tap(number);
    }
    return !is_asking;
}

static bool find_taps(void *graph) {
    FILE *file = open_taps();
    if (!file) return false;
    bool is_known = has_ggml() && ggml.node_count(graph) && has_known_layout(ggml.node(graph, 0));
    log_line("{\"graph\": %s}", is_known ? "true" : "false");
    char rule[NAME], name[NAME];
    for (tap_count = 0; is_known && fscanf(file, "%63s %63s", rule, name) == 2; tap_count++) {
        Tap *more = realloc(taps, (tap_count + 1) * sizeof(Tap));
        if (!more) break;
        taps = more;
        taps[tap_count] = find(graph, rule, name);
    }
    fclose(file);
    return is_known;
}

int ggml_backend_sched_graph_compute_async(void *scheduler, void *graph) {
    bool is_tapped = find_taps(graph);
    if (is_tapped) ggml.set_callback(scheduler, on_node, NULL);
    int status = NEXT(int, ggml_backend_sched_graph_compute_async, void *, void *)(scheduler, graph);
    if (is_tapped) ggml.set_callback(scheduler, NULL, NULL);
    return status;
}

/* Says whose rows the next graphs have: the slot, the position, the token, and whether it gets logits. */
int32_t llama_decode(void *context, Batch batch) {
    FILE *wanted = open_taps(), *log = wanted ? open_in_folder("log.jsonl") : NULL;
    if (wanted) fclose(wanted);
    if (log) {
        fputs("{\"batch\": [", log);
        for (int at = 0; batch.tokens && batch.positions && batch.sequences && batch.outputs && at < batch.count; at++)
            fprintf(log, "%s[%d, %d, %d, %d]", at ? ", " : "", batch.sequences[at][0], batch.positions[at],
                    batch.tokens[at], batch.outputs[at]);
        fputs("]}\n", log);
        fclose(log);
    }
    return NEXT(int32_t, llama_decode, void *, Batch)(context, batch);
}
