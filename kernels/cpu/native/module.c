/* Python bindings. Each checks its buffers' sizes against the shapes, then releases the GIL.

   The first two arguments of each are an index into INSTRUCTION_SETS and a thread count. Threads are OpenMP's:
   PyTorch has loaded the same runtime, so the two share one pool. */

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "kernels.h"

enum { MOST_MATRICES = 3, MOST_THREADS = 4096, LARGEST_SIZE = 1 << 28 };

static const Kernels *supported[4]; /* fastest first */
static int supported_count;

static void find_supported(void) {
#ifdef __x86_64__
    bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")
               && __builtin_cpu_supports("avx512vl");
    if (avx512 && __builtin_cpu_supports("avx512vnni")) supported[supported_count++] = &vnni_kernels;
    if (avx512) supported[supported_count++] = &avx512_kernels;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) supported[supported_count++] = &avx2_kernels;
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
#define WITHOUT_GIL(statement) Py_BEGIN_ALLOW_THREADS statement; Py_END_ALLOW_THREADS

static bool is_size(ptrdiff_t n) { return 0 < n && n <= LARGEST_SIZE; }

/* Whether the buffer is exactly [rows, row_size bytes]. It divides, so that nothing can overflow. */
static bool holds(const Py_buffer *buffer, ptrdiff_t rows, ptrdiff_t row_size) {
    return row_size > 0 && buffer->len % row_size == 0 && buffer->len / row_size == rows;
}

static bool is_packed(const Py_buffer *panels, int type, ptrdiff_t rows, ptrdiff_t columns) {
    return require(0 <= type && type < TYPE_COUNT, "no such type")
        && require(is_size(rows) && is_size(columns) && columns % LAYOUTS[type].weights == 0, "impossible matrix shape")
        && require(holds(panels, round_up(rows, ROW_MULTIPLE), row_bytes(type, columns)), "the panels do not fit");
}

/* Reads (panels, type, rows, columns). */
static bool parse_matrix(PyObject *tuple, Py_buffer *panels, Matrix *m) {
    int type;
    if (!PyArg_Parse(tuple, "(y*inn)", panels, &type, &m->rows, &m->columns)) return false;
    m->panels = panels->buf, m->type = type;
    return is_packed(panels, type, m->rows, m->columns);
}

static PyObject *pack(PyObject *module, PyObject *args) {
    BUFFER blocks = {0}, panels = {0};
    int type;
    Py_ssize_t rows, columns;
    PARSE("y*(w*inn)", &blocks, &panels, &type, &rows, &columns);
    if (!is_packed(&panels, type, rows, columns)) return NULL;
    REQUIRE(holds(&blocks, rows, row_bytes(type, columns)), "the blocks do not fit the shape");
    WITHOUT_GIL(kernels->pack(type, blocks.buf, rows, columns, panels.buf, threads));
    Py_RETURN_NONE;
}

/* Returns the blocks of a codebook type, as `pack` takes them. */
static PyObject *recoded(PyObject *module, PyObject *args) {
    BUFFER blocks = {0}, grid = {0};
    int type;
    PARSE("iy*y*", &type, &blocks, &grid);
    REQUIRE(0 <= type && type < TYPE_COUNT && LAYOUTS[type].stored, "no such codebook type");
    Layout layout = LAYOUTS[type];
    REQUIRE(blocks.len % layout.stored == 0 && grid.len == layout.grid, "the blocks or the grid do not fit the type");
    ptrdiff_t count = blocks.len / layout.stored;
    PyObject *out = PyBytes_FromStringAndSize(NULL, count * layout.bytes);
    if (!out) return NULL;
    WITHOUT_GIL(recode(type, blocks.buf, count, grid.buf, (uint8_t *)PyBytes_AS_STRING(out), threads));
    return out;
}

static PyObject *read_rows(PyObject *module, PyObject *args) {
    BUFFER panels = {0}, ids = {0}, out = {0};
    PyObject *tuple;
    Matrix m;
    PARSE("Oy*w*", &tuple, &ids, &out);
    if (!parse_matrix(tuple, &panels, &m)) return NULL;
    ptrdiff_t count = ids.len / 8;
    const int64_t *rows = ids.buf;
    REQUIRE(holds(&out, count, 4 * m.columns), "the output does not fit the ids");
    for (ptrdiff_t i = 0; i < count; i++) REQUIRE(0 <= rows[i] && rows[i] < m.rows, "a row is out of range");
    WITHOUT_GIL(for (ptrdiff_t i = 0; i < count; i++) kernels->read_row(&m, rows[i], (float *)out.buf + i * m.columns));
    Py_RETURN_NONE;
}

typedef struct {
    Py_buffer panels[MOST_MATRICES], outs[MOST_MATRICES];
} Held;

static void release_held(Held *held) {
    for (int i = 0; i < MOST_MATRICES; i++) PyBuffer_Release(&held->panels[i]), PyBuffer_Release(&held->outs[i]);
}

static PyObject *multiply(PyObject *module, PyObject *args) {
    BUFFER x = {0};
    __attribute__((cleanup(release_held))) Held held = {0};
    PyObject *tuples, *outs;
    Matrix matrices[MOST_MATRICES];
    Py_ssize_t tokens;
    PARSE("y*nO!O!", &x, &tokens, &PyList_Type, &tuples, &PyList_Type, &outs);
    Py_ssize_t count = PyList_GET_SIZE(tuples);
    REQUIRE(0 < count && count <= MOST_MATRICES && count == PyList_GET_SIZE(outs),
            "one to three matrices and outputs are needed");
    for (int i = 0; i < count; i++) {
        Matrix *m = &matrices[i];
        if (!parse_matrix(PyList_GET_ITEM(tuples, i), &held.panels[i], m)) return NULL;
        if (!PyArg_Parse(PyList_GET_ITEM(outs, i), "w*", &held.outs[i])) return NULL;
        REQUIRE(is_size(tokens) && holds(&x, tokens, 4 * m->columns), "the activations do not fit the matrix");
        REQUIRE(holds(&held.outs[i], tokens, 4 * m->rows), "the output does not fit the matrix");
        m->out = held.outs[i].buf;
    }
    bool done;
    WITHOUT_GIL(done = kernels->multiply(matrices, count, x.buf, tokens, threads));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *attend(PyObject *module, PyObject *args) {
    BUFFER q = {0}, k = {0}, v = {0}, out = {0}, cos_sin = {0}, keys = {0}, values = {0}, sinks = {0};
    Attention a;
    PARSE("w*w*y*w*y*pw*w*(nnn)pnnnnffy*", &q, &k, &v, &out, &cos_sin, &a.interleaved, &keys, &values, &a.kv_heads,
          &a.slots, &a.padded_dim, &a.half, &a.tokens, &a.head_dim, &a.start, &a.window, &a.scale, &a.softcap,
          &sinks);
    REQUIRE(is_size(a.tokens) && is_size(a.head_dim) && is_size(a.kv_heads) && is_size(a.slots)
                && is_size(a.padded_dim) && is_size(a.start + 1) && a.window >= 0, "impossible attention shape");
    ptrdiff_t head_bytes = 4 * a.head_dim, end = a.start + a.tokens;
    a.heads = q.len / head_bytes / a.tokens, a.pairs = cos_sin.len / 8 / a.tokens;
    REQUIRE(a.heads > 0 && a.heads % a.kv_heads == 0 && holds(&q, a.tokens * a.heads, head_bytes) && out.len == q.len
                && (!k.len || holds(&k, a.tokens * a.kv_heads, head_bytes)) && v.len == k.len,
            "q, k and v do not fit the heads");
    REQUIRE(!sinks.len || holds(&sinks, a.heads, 4), "the sinks do not fit the heads");
    REQUIRE(2 * a.pairs <= a.head_dim && cos_sin.len == 8 * a.pairs * a.tokens, "the cos_sin do not fit the heads");
    REQUIRE(a.slots % CACHE_MULTIPLE == 0 && a.padded_dim == round_up(a.head_dim, CACHE_MULTIPLE)
                && values.len == keys.len && holds(&keys, a.kv_heads * a.slots, a.padded_dim * (a.half ? 2 : 4)),
            "the cache does not fit the heads");
    REQUIRE(end <= a.slots || (a.window && a.window <= a.slots - a.tokens + 1), "the cache is too short");
    a.q = q.buf, a.k = k.len ? k.buf : NULL, a.v = v.buf, a.out = out.buf, a.cos_sin = cos_sin.buf;
    a.keys = keys.buf, a.values = values.buf, a.sinks = sinks.len ? sinks.buf : NULL;
    bool done;
    WITHOUT_GIL(done = kernels->attend(&a, threads));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *add_norm(PyObject *module, PyObject *args) {
    BUFFER x = {0}, weight = {0}, out = {0}, branch = {0}, sum = {0}, branch_weight = {0};
    float eps;
    PARSE("y*y*fw*|y*w*z*", &x, &weight, &eps, &out, &branch, &sum, &branch_weight);
    REQUIRE(weight.len >= 4 && weight.len % 4 == 0 && x.len % weight.len == 0 && out.len == x.len,
            "the norm does not fit its input");
    REQUIRE(!branch.buf || (branch.len == x.len && sum.len == x.len), "the branch does not fit the residual");
    REQUIRE(!branch_weight.buf || branch_weight.len == weight.len, "the two norms differ in width");
    WITHOUT_GIL(kernels->add_norm(x.buf, branch.buf, branch_weight.buf, weight.buf, sum.buf, out.buf,
                                  x.len / weight.len, weight.len / 4, eps, threads));
    Py_RETURN_NONE;
}

static PyObject *gate(PyObject *module, PyObject *args) {
    BUFFER gates = {0}, up = {0}, out = {0};
    int activation;
    PARSE("y*y*w*i", &gates, &up, &out, &activation);
    REQUIRE(0 <= activation && activation < ACTIVATION_COUNT, "no such activation");
    REQUIRE(gates.len == up.len && out.len == up.len, "gate and up differ in size");
    WITHOUT_GIL(kernels->gate(gates.buf, up.buf, out.buf, up.len / 4, activation, threads));
    Py_RETURN_NONE;
}

static PyObject *causal_conv(PyObject *module, PyObject *args) {
    BUFFER x = {0}, weight = {0}, history = {0}, out = {0};
    Py_ssize_t taps, features;
    PARSE("y*y*w*w*nn", &x, &weight, &history, &out, &taps, &features);
    REQUIRE(is_size(taps) && is_size(features) && holds(&weight, taps, 4 * features)
                && holds(&history, taps - 1, 4 * features) && x.len % (4 * features) == 0 && out.len == x.len,
            "the convolution does not fit its input");
    WITHOUT_GIL(kernels->causal_conv(x.buf, weight.buf, history.buf, out.buf, x.len / 4 / features, taps, features,
                                     threads));
    Py_RETURN_NONE;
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
    bool done;
    WITHOUT_GIL(done = kernels->delta_rule(&d, threads));
    return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

static PyObject *sweep(PyObject *module, PyObject *args) {
    BUFFER bytes = {0};
    PARSE("y*", &bytes);
    uint32_t seen;
    WITHOUT_GIL(seen = kernels->sweep(bytes.buf, bytes.len, threads));
    return PyLong_FromUnsignedLong(seen);
}

#define METHOD(name) {#name, name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(pack), METHOD(recoded), METHOD(read_rows), METHOD(multiply), METHOD(attend), METHOD(add_norm),
    METHOD(gate), METHOD(causal_conv), METHOD(delta_rule), METHOD(sweep), {0},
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
