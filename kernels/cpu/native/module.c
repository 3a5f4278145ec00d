/* Python bindings. Each checks its buffers' sizes against the shapes, and returns a call that holds on to them.
   `run` makes any number of calls, as often as it is asked, without the GIL.

   The first two arguments of a binding are an index into INSTRUCTION_SETS and a thread count. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

#if defined(HAS_NEON) && !defined(__ARM_FEATURE_DOTPROD)
#include <sys/auxv.h>
#endif

enum { LARGEST_SIZE = 1 << 28 };

static const Kernels *supported[4]; /* fastest first */
static int supported_count;

static void find_supported(void) {
#ifdef __x86_64__
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
               && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) supported[supported_count++] = &vnni_kernels;
    if (avx512) supported[supported_count++] = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported[supported_count++] = &avx2_kernels;
#elif defined(HAS_NEON) && defined(__ARM_FEATURE_DOTPROD)
    supported[supported_count++] = &neon_kernels;
#elif defined(HAS_NEON)
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) supported[supported_count++] = &neon_kernels;
#endif
    supported[supported_count++] = &portable_kernels;
}

static bool require(bool condition, const char *complaint) {
    if (!condition) PyErr_SetString(PyExc_ValueError, complaint);
    return condition;
}

/* Converters for PyArg_ParseTuple's O&. */

static int to_kernels(PyObject *object, const Kernels **kernels) {
    long index = PyLong_AsLong(object);
    if (!require(0 <= index && index < supported_count, "no such instruction set")) return 0;
    *kernels = supported[index];
    return 1;
}

static int to_threads(PyObject *object, int *threads) {
    long count = *threads = PyLong_AsLong(object);
    return require(0 < count && count <= MOST_THREADS, "the thread count is out of range");
}

/* Declares buffers, each of which is released when it goes out of scope. */
#define BUFFER __attribute__((cleanup(PyBuffer_Release))) Py_buffer
#define PARSE(format, ...)                                                                              \
    const Kernels *kernels;                                                                             \
    int threads;                                                                                        \
    if (!PyArg_ParseTuple(args, "O&O&" format, to_kernels, &kernels, to_threads, &threads, __VA_ARGS__)) return NULL
#define REQUIRE(condition, complaint) if (!require(condition, complaint)) return NULL

typedef struct {
    Kernel *kernel;
    int threads;
    PyObject *arguments; /* a tuple, which keeps the buffers alive */
    max_align_t job[];
} Call;

static void drop_call(PyObject *capsule) {
    Call *call = PyCapsule_GetPointer(capsule, "call");
    Py_DECREF(call->arguments);
    PyMem_Free(call);
}

static PyObject *new_call(Kernel *kernel, int threads, PyObject *arguments, const void *job, size_t size) {
    Call *call = PyMem_Malloc(sizeof(Call) + size);
    if (!call) return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(call, "call", drop_call);
    if (!capsule) return PyMem_Free(call), NULL;
    call->kernel = kernel, call->threads = threads, call->arguments = Py_NewRef(arguments);
    memcpy(call->job, job, size);
    return capsule;
}
#define CALL(kernel, job) new_call(kernel, threads, args, &job, sizeof job)

static void free_memory(void *pointer) { PyMem_Free(*(void **)pointer); }
#define TEMPORARY __attribute__((cleanup(free_memory)))

static PyObject *run(PyObject *module, PyObject *capsules) {
    static const char *complaints[] = {[NO_SUCH_ROW] = "a row is out of range", [NO_SUCH_EXPERT] = "no such expert",
                                       [CACHE_TOO_SHORT] = "the cache is too short"};
    Py_ssize_t count = PyTuple_GET_SIZE(capsules);
    TEMPORARY Call **calls = PyMem_New(Call *, count);
    if (!calls) return PyErr_NoMemory();
    for (Py_ssize_t i = 0; i < count; i++)
        if (!(calls[i] = PyCapsule_GetPointer(PyTuple_GET_ITEM(capsules, i), "call"))) return NULL;
    Outcome outcome = DONE;
    Py_BEGIN_ALLOW_THREADS
    for (Py_ssize_t i = 0; i < count && outcome == DONE; i++) outcome = calls[i]->kernel(calls[i]->job, calls[i]->threads);
    Py_END_ALLOW_THREADS
    if (outcome == NO_MEMORY) return PyErr_NoMemory();
    REQUIRE(outcome == DONE, complaints[outcome]);
    Py_RETURN_NONE;
}

static bool is_size(ptrdiff_t n) { return 0 < n && n <= LARGEST_SIZE; }

/* Whether the buffer is exactly [rows, row_size bytes]. It divides, so that nothing can overflow. */
static bool holds(const Py_buffer *buffer, ptrdiff_t rows, ptrdiff_t row_size) {
    return row_size > 0 && buffer->len % row_size == 0 && buffer->len / row_size == rows;
}

/* A converter for (panels, type, experts, rows, columns). */
static int to_matrix(PyObject *tuple, Matrix *m) {
    BUFFER panels = {0};
    int type;
    if (!require(PyTuple_Check(tuple), "a matrix is a tuple")) return 0;
    if (!PyArg_ParseTuple(tuple, "w*innn", &panels, &type, &m->experts, &m->rows, &m->columns)) return 0;
    m->panels = panels.buf, m->type = type;
    bool sizes = is_size(m->experts) && is_size(m->rows) && is_size(m->columns);
    return require(0 <= type && type < TYPE_COUNT, "no such type")
        && require(sizes && m->columns % LAYOUTS[type].weights == 0, "impossible matrix shape")
        && require(holds(&panels, m->experts, packed_bytes(m)), "the panels do not fit");
}

static PyObject *pack(PyObject *module, PyObject *args) {
    BUFFER blocks = {0};
    Packing p;
    PARSE("y*O&", &blocks, to_matrix, &p.matrix);
    REQUIRE(holds(&blocks, p.matrix.rows, row_bytes(p.matrix.type, p.matrix.columns)), "the blocks do not fit the shape");
    p.blocks = blocks.buf;
    return CALL(kernels->pack, p);
}

/* Leaves the blocks of a codebook type as `pack` takes them. */
static PyObject *recode_blocks(PyObject *module, PyObject *args) {
    BUFFER blocks = {0}, grid = {0}, out = {0};
    int type;
    PARSE("iy*y*w*", &type, &blocks, &grid, &out);
    REQUIRE(0 <= type && type < TYPE_COUNT && LAYOUTS[type].stored, "no such codebook type");
    Layout layout = LAYOUTS[type];
    Recoding r = {blocks.buf, grid.buf, out.buf, type, blocks.len / layout.stored};
    REQUIRE(holds(&blocks, r.count, layout.stored) && holds(&out, r.count, layout.bytes) && grid.len == layout.grid,
            "the blocks or the grid do not fit the type");
    return CALL(recode, r);
}

static PyObject *read_rows(PyObject *module, PyObject *args) {
    BUFFER ids = {0}, out = {0};
    Lookup l;
    PARSE("O&y*w*", to_matrix, &l.table, &ids, &out);
    l.ids = ids.buf, l.count = ids.len / 8, l.table.out = out.buf;
    REQUIRE(holds(&out, l.count, 4 * l.table.columns), "the output does not fit the ids");
    return CALL(kernels->read_rows, l);
}

static PyObject *multiply(PyObject *module, PyObject *args) {
    BUFFER x = {0}, chosen = {0};
    PyObject *matrices, *outs;
    Product p;
    PARSE("y*nO!O!z*p", &x, &p.tokens, &PyTuple_Type, &matrices, &PyTuple_Type, &outs, &chosen, &p.exact);
    p.x = x.buf, p.chosen = chosen.buf, p.count = PyTuple_GET_SIZE(matrices);
    REQUIRE(0 < p.count && p.count <= MOST_MATRICES && p.count == PyTuple_GET_SIZE(outs),
            "one to three matrices and outputs are needed");
    REQUIRE(!p.chosen || holds(&chosen, p.tokens, 8), "the experts do not fit the tokens");
    for (int i = 0; i < p.count; i++) {
        BUFFER out = {0};
        Matrix *m = &p.matrices[i];
        if (!to_matrix(PyTuple_GET_ITEM(matrices, i), m) || !PyArg_Parse(PyTuple_GET_ITEM(outs, i), "w*", &out)) return NULL;
        REQUIRE(is_size(p.tokens) && holds(&x, p.tokens, 4 * m->columns), "the activations do not fit the matrix");
        REQUIRE(holds(&out, p.tokens, 4 * m->rows), "the output does not fit the matrix");
        REQUIRE(m->experts == p.matrices->experts, "the stacks differ in size");
        m->out = out.buf;
    }
    return CALL(kernels->multiply, p);
}

/* Reads (keys, values, slots, whether they are float16, tokens). */
static bool parse_run(PyObject *tuple, const Attention *a, Run *run) {
    BUFFER keys = {0}, values = {0};
    if (!require(PyTuple_Check(tuple), "a run is a tuple")) return false;
    if (!PyArg_ParseTuple(tuple, "w*w*npn", &keys, &values, &run->slots, &run->half, &run->tokens)) return false;
    run->keys = keys.buf, run->values = values.buf;
    return require(is_size(run->tokens) && is_size(run->slots) && run->slots % CACHE_MULTIPLE == 0 && values.len == keys.len
                       && holds(&keys, a->kv_heads * run->slots, a->padded_dim * (run->half ? 2 : 4)),
                   "the cache does not fit the heads");
}

static PyObject *attend(PyObject *module, PyObject *args) {
    BUFFER q = {0}, k = {0}, v = {0}, out = {0}, cos_sin = {0}, positions = {0}, sinks = {0};
    PyObject *runs;
    Attention a;
    PARSE("w*w*y*w*y*pO!y*nnnnffy*", &q, &k, &v, &out, &cos_sin, &a.interleaved, &PyTuple_Type, &runs, &positions,
          &a.tokens, &a.kv_heads, &a.head_dim, &a.window, &a.scale, &a.softcap, &sinks);
    REQUIRE(is_size(a.tokens) && is_size(a.head_dim) && is_size(a.kv_heads) && a.window >= 0, "impossible attention shape");
    ptrdiff_t head_bytes = 4 * a.head_dim, rows = 0;
    a.heads = q.len / head_bytes / a.tokens, a.pairs = cos_sin.len / 8 / a.tokens;
    a.padded_dim = round_up(a.head_dim, CACHE_MULTIPLE), a.count = PyTuple_GET_SIZE(runs);
    REQUIRE(a.heads > 0 && a.heads % a.kv_heads == 0 && holds(&q, a.tokens * a.heads, head_bytes) && out.len == q.len
                && (!k.len || holds(&k, a.tokens * a.kv_heads, head_bytes)) && v.len == k.len,
            "q, k and v do not fit the heads");
    REQUIRE(!sinks.len || holds(&sinks, a.heads, 4), "the sinks do not fit the heads");
    REQUIRE(2 * a.pairs <= a.head_dim && cos_sin.len == 8 * a.pairs * a.tokens, "the cos_sin do not fit the heads");
    a.q = q.buf, a.k = k.len ? k.buf : NULL, a.v = v.buf, a.out = out.buf, a.cos_sin = cos_sin.buf;
    a.positions = positions.buf, a.sinks = sinks.len ? sinks.buf : NULL;

    size_t size = sizeof a + a.count * sizeof(Run);
    TEMPORARY Attention *job = PyMem_Malloc(size);
    if (!job) return PyErr_NoMemory();
    *job = a;
    for (Run *run = job->runs; run < job->runs + a.count; rows += run->tokens, run++) {
        if (!parse_run(PyTuple_GET_ITEM(runs, run - job->runs), &a, run)) return NULL;
        run->first = rows;
        REQUIRE(rows < positions.len / 8, "a run has no position");
    }
    REQUIRE(rows == a.tokens, "the runs do not fit the tokens");
    return new_call(kernels->attend, threads, args, job, size);
}

static PyObject *add_norm(PyObject *module, PyObject *args) {
    BUFFER x = {0}, weight = {0}, out = {0}, branch = {0}, sum = {0}, branch_weight = {0};
    float eps;
    PARSE("y*y*fw*|y*w*z*", &x, &weight, &eps, &out, &branch, &sum, &branch_weight);
    REQUIRE(weight.len >= 4 && weight.len % 4 == 0 && x.len % weight.len == 0 && out.len == x.len,
            "the norm does not fit its input");
    REQUIRE(!branch.buf || (branch.len == x.len && sum.len == x.len), "the branch does not fit the residual");
    REQUIRE(!branch_weight.buf || branch_weight.len == weight.len, "the two norms differ in width");
    Norm n = {x.buf, branch.buf, branch_weight.buf, weight.buf, sum.buf, out.buf, x.len / weight.len, weight.len / 4, eps};
    return CALL(kernels->add_norm, n);
}

static PyObject *gate(PyObject *module, PyObject *args) {
    BUFFER gates = {0}, up = {0}, out = {0};
    int activation;
    PARSE("y*y*w*i", &gates, &up, &out, &activation);
    REQUIRE(0 <= activation && activation < ACTIVATION_COUNT, "no such activation");
    REQUIRE(gates.len == up.len && out.len == up.len, "gate and up differ in size");
    Gate g = {gates.buf, up.buf, out.buf, up.len / 4, activation};
    return CALL(kernels->gate, g);
}

static PyObject *causal_conv(PyObject *module, PyObject *args) {
    BUFFER x = {0}, weight = {0}, history = {0}, out = {0};
    Py_ssize_t taps, features;
    PARSE("y*y*w*w*nn", &x, &weight, &history, &out, &taps, &features);
    REQUIRE(is_size(taps) && is_size(features) && holds(&weight, taps, 4 * features)
                && holds(&history, taps - 1, 4 * features) && x.len % (4 * features) == 0 && out.len == x.len,
            "the convolution does not fit its input");
    Convolution c = {x.buf, weight.buf, history.buf, out.buf, x.len / 4 / features, taps, features};
    return CALL(kernels->causal_conv, c);
}

static PyObject *delta_rule(PyObject *module, PyObject *args) {
    BUFFER q = {0}, k = {0}, v = {0}, alpha = {0}, beta = {0}, rate = {0}, bias = {0};
    BUFFER state = {0}, out = {0};
    DeltaRule d;
    PARSE("y*y*y*y*y*y*y*w*w*n(nnn)", &q, &k, &v, &alpha, &beta, &rate, &bias, &state, &out, &d.tokens, &d.heads,
          &d.key_dim, &d.value_dim);
    REQUIRE(is_size(d.tokens) && is_size(d.heads) && is_size(d.key_dim) && is_size(d.value_dim)
                && holds(&state, d.heads * d.key_dim, 4 * d.value_dim), "impossible state shape");
    d.key_heads = q.len / 4 / d.key_dim / d.tokens;
    REQUIRE(d.key_heads > 0 && holds(&q, d.tokens * d.key_heads, 4 * d.key_dim) && k.len == q.len
                && holds(&v, d.tokens * d.heads, 4 * d.value_dim) && out.len == v.len, "q, k and v do not fit the state");
    REQUIRE(holds(&alpha, d.tokens, 4 * d.heads) && beta.len == alpha.len && holds(&rate, d.heads, 4)
                && bias.len == rate.len, "the gates do not fit the heads");
    d.q = q.buf, d.k = k.buf, d.v = v.buf, d.alpha = alpha.buf, d.beta = beta.buf, d.rate = rate.buf, d.bias = bias.buf;
    d.state = state.buf, d.out = out.buf;
    return CALL(kernels->delta_rule, d);
}

static PyObject *sweep(PyObject *module, PyObject *args) {
    BUFFER bytes = {0};
    PARSE("y*", &bytes);
    Sweep s = {bytes.buf, bytes.len};
    return CALL(kernels->sweep, s);
}

static PyObject *packed_row_bytes(PyObject *module, PyObject *args) {
    int type;
    Py_ssize_t columns;
    if (!PyArg_ParseTuple(args, "in", &type, &columns)) return NULL;
    REQUIRE(0 <= type && type < TYPE_COUNT && is_size(columns), "no such type or size");
    return PyLong_FromSsize_t(row_bytes(type, columns));
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(run), METHOD(pack), METHOD(recode_blocks), METHOD(read_rows), METHOD(multiply), METHOD(attend),
    METHOD(add_norm), METHOD(gate), METHOD(causal_conv), METHOD(delta_rule), METHOD(sweep), METHOD(packed_row_bytes), {0},
};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

static const char *type_name(int i) { return LAYOUTS[i].name; }
static const char *set_name(int i) { return supported[i]->name; }

static int add_names(PyObject *module, const char *attribute, const char *(*name)(int), int count) {
    PyObject *names = PyTuple_New(count);
    for (int i = 0; names && i < count; i++) PyTuple_SET_ITEM(names, i, PyUnicode_InternFromString(name(i)));
    int status = PyModule_AddObjectRef(module, attribute, names);
    Py_XDECREF(names);
    return status;
}

PyMODINIT_FUNC PyInit__native(void) {
    if (!supported_count) find_supported();
    PyObject *module = PyModule_Create(&definition);
    if (module && (add_names(module, "TYPES", type_name, TYPE_COUNT)
                   || add_names(module, "INSTRUCTION_SETS", set_name, supported_count)
                   || PyModule_AddIntMacro(module, ROW_MULTIPLE) || PyModule_AddIntMacro(module, CACHE_MULTIPLE)))
        Py_CLEAR(module);
    return module;
}
