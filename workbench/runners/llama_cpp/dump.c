// Runs a GGUF in the llama.cpp that it is compiled against, and writes every node of the graph, or only the logits.
//
//   dump MODEL BACKENDS tokenize TEXT_FILE...
//       prints a line of ids for each file.
//   dump MODEL BACKENDS exact|defaults THREADS PROMPT_LENGTH ID...
//       runs the prompt at once and any further ids one by one. It writes the values, as float32 in C order, to
//       values.bin, and a line of tab-separated fields for each node to nodes.tsv:
//       first position, address, name, operation, shape, offset or -1, parameters, then each source's address and name.
//   dump MODEL BACKENDS logits THREADS LONGEST NOISE WEIGHT_NOISE TENSOR...
//       runs each text of texts.bin, which is its length and its ids as int32, exactly but for the given relative noise.
//       It writes every token's logits to logits.bin. The n-th TENSOR has the bytes of the file named n, not its own.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "llama.h"

#define CHUNK 256  // the most tokens whose logits are held at once

struct dump {
    FILE *nodes, *values;
    int position, tokens;  // of the batch that is running
    int64_t written;
};

static void require(bool holds, const char *otherwise) {
    if (!holds) {
        fprintf(stderr, "%s\n", otherwise);
        exit(1);
    }
}

// Weights and caches are left out: they are large, and a checkpoint's activations have nothing like them.
static bool is_activation(const struct ggml_tensor *node, int tokens) {
    bool floats = node->type == GGML_TYPE_F32 || node->type == GGML_TYPE_F16 || node->type == GGML_TYPE_BF16;
    bool by_token = node->ne[0] == tokens || node->ne[1] == tokens || node->ne[2] == tokens || node->ne[3] == tokens;
    bool of_a_leaf = node->view_src && node->view_src->op == GGML_OP_NONE;
    return floats && by_token && !of_a_leaf && ggml_nelements(node) > 0;
}

static float value_at(const char *place, enum ggml_type type) {
    if (type == GGML_TYPE_F32) return *(const float *)place;
    if (type == GGML_TYPE_F16) return ggml_fp16_to_fp32(*(const ggml_fp16_t *)place);
    return ggml_bf16_to_fp32(*(const ggml_bf16_t *)place);
}

static void write_values(struct dump *dump, const struct ggml_tensor *node) {
    const int64_t *ne = node->ne;
    const size_t *nb = node->nb;
    char *bytes = malloc(ggml_nbytes(node));
    float *row = malloc(ne[0] * sizeof(float));
    require(bytes && row, "out of memory");
    ggml_backend_tensor_get(node, bytes, 0, ggml_nbytes(node));
    for (int64_t r = 0; r < ne[1] * ne[2] * ne[3]; r++) {
        const char *start = bytes + r % ne[1] * nb[1] + r / ne[1] % ne[2] * nb[2] + r / ne[1] / ne[2] * nb[3];
        for (int64_t i = 0; i < ne[0]; i++) row[i] = value_at(start + i * nb[0], node->type);
        require(fwrite(row, sizeof(float), ne[0], dump->values) == (size_t)ne[0], "the disk is full: set TMPDIR");
    }
    dump->written += ggml_nelements(node);
    free(row);
    free(bytes);
}

static bool on_node(struct ggml_tensor *node, bool ask, void *data) {
    struct dump *dump = data;
    if (ask) return true;
    bool kept = is_activation(node, dump->tokens);
    fprintf(dump->nodes, "%d\t%p\t%s\t%s\t", dump->position, (void *)node, node->name, ggml_op_desc(node));
    for (int axis = 3; axis >= 0; axis--) fprintf(dump->nodes, "%" PRId64 " ", node->ne[axis]);
    fprintf(dump->nodes, "\t%" PRId64 "\t", kept ? dump->written : -1);
    for (size_t i = 0; i < sizeof node->op_params / sizeof(int32_t); i++) fprintf(dump->nodes, "%d ", node->op_params[i]);
    for (int i = 0; i < GGML_MAX_SRC; i++)
        if (node->src[i]) fprintf(dump->nodes, "\t%p\t%s", (void *)node->src[i], node->src[i]->name);
    fputc('\n', dump->nodes);
    if (kept) write_values(dump, node);
    return true;
}

static void tokenize(const struct llama_model *model, const char *path) {
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "cannot read the text");
    long size = ftell(file), most = 4 * size + 16;
    char *text = malloc(size + 1);
    llama_token *ids = malloc(most * sizeof *ids);
    rewind(file);
    require(text && ids && fread(text, 1, size, file) == (size_t)size, "cannot read the text");
    int count = llama_tokenize(llama_model_get_vocab(model), text, size, ids, most, true, true);
    for (int i = 0; i < count; i++) printf("%d ", ids[i]);
    putchar('\n');
    fclose(file);
    free(ids);
    free(text);
}

static struct llama_context *new_context(struct llama_model *model, bool exact, int threads, int tokens, int batch,
                                         ggml_backend_sched_eval_callback callback, void *data) {
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = tokens;
    options.n_batch = options.n_ubatch = batch;
    options.n_threads = options.n_threads_batch = threads;
    options.cb_eval = callback;
    options.cb_eval_user_data = data;
    if (exact) {
        options.type_k = options.type_v = GGML_TYPE_F32;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        options.op_offload = false;
    }
    struct llama_context *context = llama_init_from_model(model, options);
    require(context, "llama.cpp cannot make a context");
    return context;
}

// Runs the ids that are in the batch, from this position on.
static void decode(struct llama_context *context, struct llama_batch batch, int position, int tokens) {
    batch.n_tokens = tokens;
    for (int i = 0; i < tokens; i++) {
        batch.pos[i] = position + i;
        batch.n_seq_id[i] = 1;
        batch.seq_id[i][0] = 0;
        batch.logits[i] = true;
    }
    require(llama_decode(context, batch) == 0, "llama_decode failed");
}

static void run(struct llama_model *model, bool exact, int threads, int prompt, int count, char **ids) {
    struct dump dump = {fopen("nodes.tsv", "w"), fopen("values.bin", "wb"), 0, prompt, 0};
    require(dump.nodes && dump.values, "cannot write the nodes");
    int room = (count / CHUNK + 1) * CHUNK;
    struct llama_context *context = new_context(model, exact, threads, room, room, on_node, &dump);
    struct llama_batch batch = llama_batch_init(prompt, 0, 1);
    for (; dump.position < count; dump.position += dump.tokens, dump.tokens = 1) {
        for (int i = 0; i < dump.tokens; i++) batch.token[i] = atoi(ids[dump.position + i]);
        decode(context, batch, dump.position, dump.tokens);
    }
    require(fclose(dump.nodes) == 0 && fclose(dump.values) == 0, "the disk is full: set TMPDIR");
    llama_batch_free(batch);
    llama_free(context);
}

struct changes {
    float noise, weight_noise;  // of what an engine stores between its steps, and of what a matrix gives
    int width;                  // of the residual stream
    uint32_t random;
    int count;  // of the tensors that have other bytes
    char **names, **bytes;
};

static char *read_bytes(int number) {
    char path[16];
    snprintf(path, sizeof path, "%d", number);
    FILE *file = fopen(path, "rb");
    require(file && fseek(file, 0, SEEK_END) == 0, "cannot read a tensor");
    size_t size = ftell(file);
    char *bytes = aligned_alloc(64, GGML_PAD(size, 64));
    rewind(file);
    require(bytes && fread(bytes, 1, size, file) == size, "cannot read a tensor");
    fclose(file);
    return bytes;
}

// The weights are mapped read-only, so a tensor, or a view of it, is pointed at its other bytes.
static void redirect(struct ggml_tensor *tensor, const struct changes *changes) {
    const char *name = tensor->view_src ? tensor->view_src->name : tensor->name;
    for (int i = 0; i < changes->count; i++)
        if (strcmp(name, changes->names[i]) == 0) tensor->data = changes->bytes[i] + tensor->view_offs;
}

static bool is_weight(const struct ggml_tensor *tensor) {
    return tensor && tensor->buffer && ggml_backend_buffer_get_usage(tensor->buffer) == GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// An engine rounds the results of products, norms and biases, of RoPE, and the residual stream.
static float noise_of(const struct ggml_tensor *node, const struct changes *changes) {
    if (node->type != GGML_TYPE_F32 || !ggml_is_contiguous(node) || is_weight(node)) return 0;
    bool of_a_matrix = node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_MUL_MAT_ID || node->op == GGML_OP_GET_ROWS;
    if (of_a_matrix) return is_weight(node->src[0]) ? changes->weight_noise : 0;
    bool of_the_stream = node->op == GGML_OP_ADD && node->ne[0] == changes->width;
    return is_weight(node->src[1]) || node->op == GGML_OP_ROPE || of_the_stream ? changes->noise : 0;
}

static bool change_node(struct ggml_tensor *node, bool ask, void *data) {
    struct changes *changes = data;
    float noise = noise_of(node, changes), *values = node->data;
    if (ask) {
        for (int i = 0; i < GGML_MAX_SRC; i++)
            if (node->src[i]) redirect(node->src[i], changes);
        return noise > 0;
    }
    for (int64_t i = 0, count = ggml_nelements(node); i < count; i++) {
        changes->random = 1664525 * changes->random + 1013904223;
        values[i] *= 1 + noise * 1.732f * ((int32_t)changes->random / 0x1p31f);  // uniform, with a variance of 1
    }
    return true;
}

static void write_logits(struct llama_model *model, int count, char **words) {
    struct changes changes = {atof(words[2]), atof(words[3]), llama_model_n_embd(model), 0, count - 4, words + 4};
    changes.bytes = calloc(count, sizeof(char *));
    for (int i = 0; i < changes.count; i++) changes.bytes[i] = read_bytes(i);
    FILE *texts = fopen("texts.bin", "rb"), *out = fopen("logits.bin", "wb");
    require(texts && out, "cannot write the logits");
    int longest = GGML_PAD(atoi(words[1]), CHUNK);
    struct llama_context *context = new_context(model, true, atoi(words[0]), longest, CHUNK, change_node, &changes);
    struct llama_batch batch = llama_batch_init(CHUNK, 0, 1);
    size_t columns = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int32_t length; fread(&length, sizeof length, 1, texts) == 1;) {
        llama_memory_clear(llama_get_memory(context), true);
        for (int position = 0; position < length; position += CHUNK) {
            int tokens = length - position < CHUNK ? length - position : CHUNK;
            require(fread(batch.token, sizeof *batch.token, tokens, texts) == (size_t)tokens, "cannot read the ids");
            decode(context, batch, position, tokens);
            for (int i = 0; i < tokens; i++) {
                const float *row = llama_get_logits_ith(context, i);
                require(row, "this model gives no logits");
                require(fwrite(row, sizeof *row, columns, out) == columns, "the disk is full: set TMPDIR");
            }
        }
    }
    require(fclose(out) == 0, "the disk is full: set TMPDIR");
    llama_batch_free(batch);
    llama_free(context);
}

int main(int count, char **words) {
    require(count > 4, "too few arguments");
    bool tokenizing = strcmp(words[3], "tokenize") == 0, only_logits = strcmp(words[3], "logits") == 0;
    bool exact = only_logits || strcmp(words[3], "exact") == 0;
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(words[2]);  // a build with GGML_BACKEND_DL
    llama_backend_init();
    ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params options = llama_model_default_params();
    options.vocab_only = tokenizing;
    if (exact || tokenizing) options.devices = no_devices;  // a GPU rounds even the products of float32
    if (only_logits) options.use_extra_bufts = false;       // which would copy the weights, into another layout
    struct llama_model *model = llama_model_load_from_file(words[1], options);
    require(model, "llama.cpp cannot load the model");
    if (tokenizing)
        for (int i = 4; i < count; i++) tokenize(model, words[i]);
    else if (only_logits)
        write_logits(model, count - 4, words + 4);
    else
        run(model, exact, atoi(words[4]), atoi(words[5]), count - 6, words + 6);
    llama_model_free(model);
    return 0;
}
