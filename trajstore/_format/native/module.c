/* The gather as a Python module on the stable ABI. `_native.pyi` describes its functions. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>
#include <stdlib.h>
#include <string.h>

#include "gather.h"
#include "ring.h"

#define SHARD "trajstore shard"
#define DICTIONARY "trajstore dictionary"
#define MAX_SPARE (2 * MAX_THREADS)

/* Workspaces that no call is using. The GIL guards them, so a fork never finds them locked. */
static Workspace spare[MAX_SPARE];
static int num_spare;
static PyObject *native_attribute;

/* zstd and its dictionaries. */

static PyObject *use_zstd(PyObject *Py_UNUSED(module), PyObject *args)
{
    unsigned long long addresses[6];
    if (!PyArg_ParseTuple(args, "KKKKKK", &addresses[0], &addresses[1], &addresses[2],
                          &addresses[3], &addresses[4], &addresses[5]))
        return NULL;
    zstd.create_context = (void *)(uintptr_t)addresses[0];
    zstd.free_context = (void *)(uintptr_t)addresses[1];
    zstd.create_dictionary = (void *)(uintptr_t)addresses[2];
    zstd.free_dictionary = (void *)(uintptr_t)addresses[3];
    zstd.declared_size = (void *)(uintptr_t)addresses[4];
    zstd.decompress = (void *)(uintptr_t)addresses[5];
    Py_RETURN_NONE;
}

static void free_dictionary(PyObject *capsule)
{
    zstd.free_dictionary(PyCapsule_GetPointer(capsule, DICTIONARY));
}

static PyObject *dictionary(PyObject *Py_UNUSED(module), PyObject *content)
{
    char *data;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(content, &data, &size) < 0)
        return NULL;
    void *prepared = zstd.create_dictionary(data, size);
    if (prepared == NULL)
        Py_RETURN_NONE;
    PyObject *capsule = PyCapsule_New(prepared, DICTIONARY, free_dictionary);
    if (capsule == NULL)
        zstd.free_dictionary(prepared);
    return capsule;
}

/* Shards. */

typedef struct {
    Shard shard;
    PyObject *arguments; /* Immutable objects that own all that the shard points to. */
} HeldShard;

static void free_shard(PyObject *capsule)
{
    HeldShard *held = PyCapsule_GetPointer(capsule, SHARD);
    Py_DECREF(held->arguments);
    free(held);
}

static PyObject *shard(PyObject *Py_UNUSED(module), PyObject *args)
{
    const char *path;
    long long rows, chunk_rows, row_bytes, start, codec;
    PyObject *bounds, *prepared;
    if (!PyArg_ParseTuple(args, "yLLLLSLO", &path, &rows, &chunk_rows, &row_bytes, &start, &bounds,
                          &codec, &prepared))
        return NULL;
    if (codec < 0 || codec >= NUM_CODECS)
        Py_RETURN_NONE;
    Shard parsed = {.path = path, .rows = rows, .chunk_rows = chunk_rows, .row_bytes = row_bytes,
                    .start = start, .codec = (CodecId)codec};
    parsed.bounds = PyBytes_Size(bounds) > 0 ? PyBytes_AsString(bounds) : NULL;
    if (prepared != Py_None && !(parsed.dictionary = PyCapsule_GetPointer(prepared, DICTIONARY)))
        return NULL;
    if (!shard_prepare(&parsed, PyBytes_Size(bounds)))
        Py_RETURN_NONE;

    HeldShard *held = malloc(sizeof *held);
    if (held == NULL)
        return PyErr_NoMemory();
    PyObject *capsule = PyCapsule_New(held, SHARD, free_shard);
    if (capsule == NULL)
        free(held);
    else
        *held = (HeldShard){parsed, Py_NewRef(args)};
    return capsule;
}

/* One call of `gather`. Each step returns false with an exception set, or true. */

typedef struct {
    Gather gather;
    int outs;
    Wanted *wanted;
    Py_buffer *views;
    size_t num_views;
    uint8_t **out_pointers;
    const Shard **shards;
    Bytes *fetched;
    PyObject *held; /* Keeps alive what the call uses, which other threads may drop from caches. */
    bool lacks_shard;
    PyThreadState *thread;
} Call;

static bool value_error(const char *why)
{
    PyErr_SetString(PyExc_ValueError, why);
    return false;
}

static bool out_of_memory(void)
{
    PyErr_NoMemory();
    return false;
}

static Py_buffer *view_of(Call *call, PyObject *array, int flags)
{
    Py_buffer *view = &call->views[call->num_views];
    if (array == NULL || PyObject_GetBuffer(array, view, flags | PyBUF_C_CONTIGUOUS) < 0)
        return NULL;
    call->num_views++;
    return view;
}

static bool allocate(Call *call, Py_ssize_t outs, Py_ssize_t columns)
{
    if (outs < 1 || outs > INT16_MAX || columns < 1 || columns > INT16_MAX)
        return value_error("there must be some outputs and some columns");
    call->outs = (int)outs;
    call->wanted = calloc(outs, sizeof(Wanted));
    call->views = calloc(outs * (2 + columns), sizeof(Py_buffer));
    call->out_pointers = calloc(outs * columns, sizeof(uint8_t *));
    call->gather.columns = calloc(columns, sizeof(Column));
    call->gather.num_columns = columns;
    call->held = PyList_New(0);
    bool has_all = call->wanted && call->views && call->out_pointers && call->gather.columns;
    return (has_all && call->held) || out_of_memory();
}

static bool parse_addresses(Call *call, PyObject *addresses)
{
    for (int out = 0; out < call->outs; out++) {
        PyObject *pair = PyList_GetItem(addresses, out);
        Py_buffer *segments = pair ? view_of(call, PyTuple_GetItem(pair, 0), 0) : NULL;
        Py_buffer *rows = segments ? view_of(call, PyTuple_GetItem(pair, 1), 0) : NULL;
        if (rows == NULL)
            return false;
        if (segments->itemsize != 8 || rows->itemsize != 8 || !segments->len || !rows->len ||
            rows->len % segments->len || (out && rows->len / 8 != call->wanted[0].count))
            return value_error("the addresses must be int64, and as many for each output");
        call->wanted[out] =
            (Wanted){segments->buf, rows->buf, rows->len / 8, rows->len / segments->len};
    }
    return true;
}

static bool parse_outs(Call *call, PyObject *names, PyObject *outs)
{
    for (size_t i = 0; i < call->gather.num_columns; i++) {
        Column *column = &call->gather.columns[i];
        column->outs = call->out_pointers + i * call->outs;
        for (int out = 0; out < call->outs; out++) {
            PyObject *name = PyList_GetItem(names, i), *by_name = PyList_GetItem(outs, out);
            PyObject *array = name && by_name ? PyObject_GetItem(by_name, name) : NULL;
            Py_buffer *view = view_of(call, array, PyBUF_WRITABLE);
            Py_XDECREF(array);
            if (view == NULL)
                return false;
            if (out == 0)
                column->row_bytes = view->len / call->wanted[0].count;
            if (column->row_bytes < 1 || view->len != column->row_bytes * call->wanted[0].count)
                return value_error("an output must have a row for each address");
            column->outs[out] = view->buf;
        }
    }
    return true;
}

static bool make_plan(Call *call, int threads)
{
    int64_t row_bytes = 0;
    for (size_t i = 0; i < call->gather.num_columns; i++)
        row_bytes += call->gather.columns[i].row_bytes * call->outs;
    PlanResult result = plan_make(&call->gather.plan, call->wanted, call->outs, row_bytes, threads);
    if (result == BAD_ADDRESS)
        return value_error("an address lies outside any segment");
    call->shards = calloc(call->gather.plan.num_arrays * call->gather.num_columns, sizeof(Shard *));
    return (result == PLANNED && call->shards) || out_of_memory();
}

/* Sets `*found` to NULL for a shard that is not there, or that this code cannot decode. */
static bool find_shard(Call *call, PyObject *by_array, int64_t array, const Shard **found)
{
    PyObject *key = PyLong_FromLongLong(array);
    PyObject *owner = key && by_array ? PyDict_GetItemWithError(by_array, key) : NULL;
    Py_XDECREF(key);
    call->lacks_shard |= owner == NULL;
    PyObject *capsule = owner ? PyObject_GetAttr(owner, native_attribute) : NULL;
    *found = NULL;
    if (capsule && capsule != Py_None && PyList_Append(call->held, capsule) == 0)
        *found = PyCapsule_GetPointer(capsule, SHARD);
    Py_XDECREF(capsule);
    return !PyErr_Occurred();
}

static bool find_shards(Call *call, PyObject *tables)
{
    const Plan *plan = &call->gather.plan;
    for (size_t i = 0; i < call->gather.num_columns && !call->lacks_shard; i++) {
        Column *column = &call->gather.columns[i];
        const Shard **shards = call->shards + i * plan->num_arrays;
        bool is_usable = true;
        for (const Task *task = plan->tasks; task < plan->tasks + plan->num_tasks; task++) {
            const Shard **found = &shards[task->begin->shard];
            if (!*found && !find_shard(call, PyList_GetItem(tables, i), task->begin->array, found))
                return false;
            is_usable &= *found && (*found)->row_bytes == column->row_bytes;
        }
        column->shards = is_usable && plan_fits(plan, shards) ? shards : NULL;
    }
    return true;
}

/* The (column, array, offset, size) of every span, in the order in which tasks come to them. */
static PyObject *list_spans(Gather *gather)
{
    PyObject *spans = PyList_New(0);
    Task *tasks = gather->plan.tasks;
    for (Task *task = tasks; spans && task < tasks + gather->plan.num_tasks; task++) {
        task->first_span = PyList_Size(spans);
        for (size_t i = 0; spans && i < gather->num_columns; i++) {
            const Shard **shards = gather->columns[i].shards;
            Span span = {0};
            while (spans && shards && plan_next_span(task, shards[task->begin->shard], &span)) {
                PyObject *item = Py_BuildValue("nLLL", (Py_ssize_t)i, (long long)task->begin->array,
                                               (long long)span.offset, (long long)span.size);
                if (item == NULL || PyList_Append(spans, item) < 0)
                    Py_CLEAR(spans);
                Py_XDECREF(item);
            }
        }
    }
    return spans;
}

static bool fetch_spans(Call *call, PyObject *fetch)
{
    PyObject *spans = list_spans(&call->gather);
    if (spans == NULL)
        return false;
    Py_ssize_t count = PyList_Size(spans);
    PyObject *replies = PyObject_CallFunctionObjArgs(fetch, spans, NULL);
    Py_DECREF(spans);
    call->gather.fetched = call->fetched = calloc(count + 1, sizeof(Bytes));
    bool is_ok = replies && (call->fetched || out_of_memory());
    for (Py_ssize_t i = 0; is_ok && i < count; i++) {
        PyObject *reply = PyList_GetItem(replies, i);
        char *data = NULL;
        Py_ssize_t size = 0;
        is_ok = reply && PyBytes_AsStringAndSize(reply, &data, &size) == 0 &&
                  PyList_Append(call->held, reply) == 0;
        call->fetched[i] = (Bytes){(const uint8_t *)data, size};
    }
    Py_XDECREF(replies);
    return is_ok;
}

static bool is_interrupted(void *argument)
{
    Call *call = argument;
    PyEval_RestoreThread(call->thread);
    bool has_raised = PyErr_CheckSignals() < 0;
    call->thread = PyEval_SaveThread();
    return has_raised;
}

/* Only the main thread checks for signals. At exit, Python ends any other that asks for the GIL. */
static bool run(Call *call, bool is_main)
{
    Gather *gather = &call->gather;
    for (int i = 0; i < gather->plan.threads && num_spare > 0; i++)
        gather->workspaces[i] = spare[--num_spare];
    call->thread = PyEval_SaveThread();
    gather_run(gather, is_main ? is_interrupted : NULL, call);
    PyEval_RestoreThread(call->thread);
    for (int i = 0; i < gather->plan.threads; i++) {
        workspace_trim(&gather->workspaces[i]);
        if (num_spare < MAX_SPARE)
            spare[num_spare++] = gather->workspaces[i];
        else
            workspace_free(&gather->workspaces[i]);
    }
    return !atomic_load(&gather->is_stopped);
}

static PyObject *unfilled_names(Gather *gather, PyObject *names)
{
    PyObject *left = PyList_New(0);
    for (size_t i = 0; left && i < gather->num_columns; i++) {
        if (gather->columns[i].shards && !atomic_load(&gather->columns[i].has_failed))
            continue;
        PyObject *name = PyList_GetItem(names, i);
        if (name == NULL || PyList_Append(left, name) < 0)
            Py_CLEAR(left);
    }
    return left;
}

static void free_call(Call *call)
{
    for (size_t i = 0; i < call->num_views; i++)
        PyBuffer_Release(&call->views[i]);
    Py_XDECREF(call->held);
    plan_free(&call->gather.plan);
    free(call->gather.columns);
    free(call->wanted);
    free(call->views);
    free(call->out_pointers);
    free(call->shards);
    free(call->fetched);
    free(call);
}

static PyObject *gather(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *addresses, *outs, *names, *tables, *fetch, *result = NULL;
    int threads, is_main;
    if (!PyArg_ParseTuple(args, "O!O!O!O!Oip", &PyList_Type, &addresses, &PyList_Type, &outs,
                          &PyList_Type, &names, &PyList_Type, &tables, &fetch, &threads,
                          &is_main))
        return NULL;
    Call *call = calloc(1, sizeof *call);
    if (call == NULL)
        return PyErr_NoMemory();
    if (allocate(call, PyList_Size(addresses), PyList_Size(names)) &&
        parse_addresses(call, addresses) && parse_outs(call, names, outs) &&
        make_plan(call, threads) && find_shards(call, tables)) {
        if (call->lacks_shard)
            result = Py_NewRef(Py_None);
        else if ((fetch == Py_None || fetch_spans(call, fetch)) && run(call, is_main))
            result = unfilled_names(&call->gather, names);
    }
    free_call(call);
    return result;
}

static bool parse_copies(Take *take, Py_buffer *views, PyObject *pairs)
{
    for (size_t i = 0; i < take->num_copies; i++) {
        PyObject *source, *out;
        Py_buffer *from = &views[2 * i], *to = from + 1;
        if (!PyArg_ParseTuple(PyList_GetItem(pairs, i), "OO", &source, &out) ||
            PyObject_GetBuffer(source, from, PyBUF_SIMPLE) < 0 ||
            PyObject_GetBuffer(out, to, PyBUF_WRITABLE) < 0)
            return false;
        int64_t row_bytes = to->len / take->out_count;
        if (row_bytes < 1 || to->len % take->out_count)
            return value_error("an output must have a row for each address");
        take->copies[i] = (Copy){from->buf, to->buf, row_bytes};
        if (from->len / row_bytes < take->source_rows)
            take->source_rows = from->len / row_bytes;
    }
    return true;
}

static PyObject *take(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer rows, out_rows = {0};
    PyObject *pairs;
    int threads;
    long long out_count = 0;
    if (!PyArg_ParseTuple(args, "y*O!i|y*L", &rows, &PyList_Type, &pairs, &threads, &out_rows,
                          &out_count))
        return NULL;
    size_t count = PyList_Size(pairs);
    Py_buffer *views = calloc(2 * count + 1, sizeof(Py_buffer));
    Take request = {.rows = rows.buf, .count = rows.len / 8, .source_rows = INT64_MAX};
    request.copies = calloc(count + 1, sizeof(Copy));
    request.num_copies = count;
    request.out_rows = out_rows.buf;
    request.out_count = out_rows.obj ? out_count : request.count;
    bool is_ok = (views && request.copies) || out_of_memory();
    if (is_ok && out_rows.obj && (out_rows.len != rows.len || out_count < 1))
        is_ok = value_error("each row must have a place in the outputs");
    if (is_ok && count && request.count && (is_ok = parse_copies(&request, views, pairs))) {
        PyThreadState *thread = PyEval_SaveThread();
        is_ok = take_run(&request, threads);
        PyEval_RestoreThread(thread);
        is_ok = is_ok || value_error("a row lies outside its column");
    }
    for (size_t i = 0; views && i < 2 * count; i++)
        PyBuffer_Release(&views[i]);
    PyBuffer_Release(&rows);
    PyBuffer_Release(&out_rows);
    free(views);
    free(request.copies);
    return is_ok ? Py_NewRef(Py_None) : NULL;
}

static PyObject *latest(PyObject *Py_UNUSED(module), PyObject *args)
{
    Py_buffer times, spans, origins, offsets, max_age, values, out, present;
    int is_float;
    if (!PyArg_ParseTuple(args, "y*y*y*y*y*pz*w*w*", &times, &spans, &origins, &offsets, &max_age,
                          &is_float, &values, &out, &present))
        return NULL;
    Search search = {.times = times.buf, .num_times = times.len / 8,
                     .origins = origins.buf, .num_windows = origins.len / 8,
                     .offsets = offsets.buf, .num_offsets = offsets.len / 8,
                     .spans = spans.buf, .num_spans = spans.len / sizeof(SampleSpan),
                     .is_float = is_float, .values = values.buf, .out = out.buf,
                     .row_bytes = present.len ? out.len / present.len : 8, .present = present.buf};
    bool is_ok = max_age.len == 8 && search.num_offsets > 0 &&
                 present.len / search.num_offsets == search.num_windows &&
                 (values.buf ? search.row_bytes > 0 : search.row_bytes == 8);
    if (is_ok) {
        search.num_values = values.len / search.row_bytes;
        memcpy(&search.max_age, max_age.buf, 8);
        PyThreadState *thread = PyEval_SaveThread();
        is_ok = search_latest(&search);
        PyEval_RestoreThread(thread);
    }
    Py_buffer *views[] = {&times, &spans, &origins, &offsets, &max_age, &values, &out, &present};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++)
        PyBuffer_Release(views[i]);
    return is_ok || value_error("a span or an output does not fit") ? Py_NewRef(Py_None) : NULL;
}

static PyObject *read_ring(PyObject *Py_UNUSED(module), PyObject *args)
{
    int file;
    long long ring_at, capacity, head, row_bytes;
    Py_buffer keys, sets, rows, out, found;
    if (!PyArg_ParseTuple(args, "iLLLy*y*y*w*Lw*", &file, &ring_at, &capacity, &head, &keys, &sets,
                          &rows, &out, &row_bytes, &found))
        return NULL;
    Py_ssize_t count = found.len;
    const int64_t *row = rows.buf, *set_at = sets.buf;
    bool is_ok = capacity > 0 && ring_at >= 0 && head >= 0 && row_bytes > 0 &&
                 keys.len == count * RING_KEY_BYTES && sets.len == count * 8 &&
                 rows.len == count * 8;
    for (Py_ssize_t i = 0; is_ok && i < count; i++)
        is_ok = row[i] >= 0 && row[i] < out.len / row_bytes;
    if (is_ok) {
        Ring ring = {file, ring_at, capacity, head};
        PyThreadState *thread = PyEval_SaveThread();
        for (Py_ssize_t i = 0; i < count; i++)
            ((bool *)found.buf)[i] =
                ring_read(&ring, (uint8_t *)keys.buf + i * RING_KEY_BYTES, set_at[i],
                          (uint8_t *)out.buf + row[i] * row_bytes, row_bytes);
        PyEval_RestoreThread(thread);
    }
    Py_buffer *views[] = {&keys, &sets, &rows, &out, &found};
    for (size_t i = 0; i < sizeof views / sizeof *views; i++)
        PyBuffer_Release(views[i]);
    return is_ok || value_error("each key must have a set and a row") ? Py_NewRef(Py_None) : NULL;
}

/* Sets or finds leaves. Both take the tree's levels, int64 slots, and a float64 for each slot. */
static PyObject *use_sums(PyObject *args, bool sets)
{
    PyObject *levels;
    Py_buffer slots, values, views[MAX_DEPTH] = {0};
    if (!PyArg_ParseTuple(args, sets ? "O!y*y*" : "O!w*w*", &PyList_Type, &levels, &slots, &values))
        return NULL;
    Py_ssize_t depth = PyList_Size(levels);
    Sums tree = {.depth = 0};
    bool is_ok = depth > 0 && depth <= MAX_DEPTH && slots.len == values.len;
    for (int i = 0; is_ok && i < depth; i++) {
        is_ok = !PyObject_GetBuffer(PyList_GetItem(levels, i), &views[i], PyBUF_WRITABLE) &&
                views[i].len >= 8 && views[i].len % 8 == 0 &&
                (i == 0 || views[i].len * FAN == views[i - 1].len) &&
                (i < depth - 1 || views[i].len <= 8 * MAX_TOP);
        tree.levels[tree.depth++] = views[i].buf;
    }
    tree.num_leaves = views[0].len / 8;
    if (is_ok && sets)
        is_ok = sums_set(&tree, slots.buf, values.buf, slots.len / 8);
    else if (is_ok)
        sums_find(&tree, values.buf, slots.buf, slots.len / 8);
    for (int i = 0; i < tree.depth; i++)
        PyBuffer_Release(&views[i]);
    PyBuffer_Release(&slots);
    PyBuffer_Release(&values);
    return is_ok || value_error("the slots do not fit the tree") ? Py_NewRef(Py_None) : NULL;
}

static PyObject *set_leaves(PyObject *Py_UNUSED(module), PyObject *args)
{
    return use_sums(args, true);
}

static PyObject *find_leaves(PyObject *Py_UNUSED(module), PyObject *args)
{
    return use_sums(args, false);
}

static PyMethodDef functions[] = {
    {"use_zstd", use_zstd, METH_VARARGS, NULL},
    {"dictionary", dictionary, METH_O, NULL},
    {"shard", shard, METH_VARARGS, NULL},
    {"gather", gather, METH_VARARGS, NULL},
    {"take", take, METH_VARARGS, NULL},
    {"latest", latest, METH_VARARGS, NULL},
    {"read_ring", read_ring, METH_VARARGS, NULL},
    {"set_leaves", set_leaves, METH_VARARGS, NULL},
    {"find_leaves", find_leaves, METH_VARARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, .m_name = "_native", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__native(void)
{
    crc32c_prepare();
    native_attribute = PyUnicode_InternFromString("native");
    return native_attribute ? PyModule_Create(&definition) : NULL;
}
