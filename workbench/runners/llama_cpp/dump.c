// Runs a GGUF in the llama.cpp that it is compiled against, and writes every node of the graph.
//
//   dump MODEL BACKENDS tokenize TEXT_FILE...
//       prints a line of ids for each file.
//   dump MODEL BACKENDS exact|defaults THREADS PROMPT_LENGTH ID...
//       runs the prompt at once and any further ids one by one. It writes the values, as float32 in C order, to
//       values.bin, and a line of tab-separated fields for each node to nodes.tsv:
//       first position, address, name, operation, shape, offset or -1, parameters, then each source's address and name.
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "ggml-backend.h"
#include "llama.h"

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

static void run(struct llama_model *model, bool exact, int threads, int prompt, int count, char **ids) {
    struct dump dump = {fopen("nodes.tsv", "w"), fopen("values.bin", "wb"), 0, prompt, 0};
    require(dump.nodes && dump.values, "cannot write the nodes");
    struct llama_context_params options = llama_context_default_params();
    options.n_ctx = options.n_batch = options.n_ubatch = (count / 256 + 1) * 256;
    options.n_threads = options.n_threads_batch = threads;
    options.cb_eval = on_node;
    options.cb_eval_user_data = &dump;
    if (exact) {
        options.type_k = options.type_v = GGML_TYPE_F32;
        options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        options.op_offload = false;
    }
    struct llama_context *context = llama_init_from_model(model, options);
    require(context, "llama.cpp cannot make a context");
    struct llama_batch batch = llama_batch_init(prompt, 0, 1);
    for (; dump.position < count; dump.position += dump.tokens, dump.tokens = 1) {
        batch.n_tokens = dump.tokens;
        for (int i = 0; i < dump.tokens; i++) {
            batch.token[i] = atoi(ids[dump.position + i]);
            batch.pos[i] = dump.position + i;
            batch.n_seq_id[i] = 1;
            batch.seq_id[i][0] = 0;
            batch.logits[i] = true;
        }
        require(llama_decode(context, batch) == 0, "llama_decode failed");
    }
    require(fclose(dump.nodes) == 0 && fclose(dump.values) == 0, "the disk is full: set TMPDIR");
    llama_batch_free(batch);
    llama_free(context);
}

int main(int count, char **words) {
    require(count > 4, "too few arguments");
    bool tokenizing = strcmp(words[3], "tokenize") == 0, exact = strcmp(words[3], "exact") == 0;
    if (ggml_backend_dev_count() == 0) ggml_backend_load_all_from_path(words[2]);  // a build with GGML_BACKEND_DL
    llama_backend_init();
    ggml_backend_dev_t no_devices[] = {NULL};
    struct llama_model_params options = llama_model_default_params();
    options.vocab_only = tokenizing;
    if (exact || tokenizing) options.devices = no_devices;  // a GPU rounds even the products of float32
    struct llama_model *model = llama_model_load_from_file(words[1], options);
    require(model, "llama.cpp cannot load the model");
    if (tokenizing)
        for (int i = 4; i < count; i++) tokenize(model, words[i]);
    else
        run(model, exact, atoi(words[4]), atoi(words[5]), count - 6, words + 6);
    llama_model_free(model);
    return 0;
}
