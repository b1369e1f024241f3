/* The CUDA driver calls that the runtime makes, on host memory.

   Like the real driver it wants a current context in each thread, and its handles do not fit in 32
   bits. A stream does its work only when something waits for it, and freed memory is unmapped, so
   a result that is read early is wrong and a use after free crashes. The `double_` functions are
   for the tensorrt double and the tests. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

enum { OK = 0, INVALID_VALUE = 1, NO_MEMORY = 2, NOT_INITIALIZED = 3, NO_DEVICE = 100,
       INVALID_CONTEXT = 201, INVALID_HANDLE = 400, LAUNCH_FAILED = 719, CAPTURE_UNSUPPORTED = 900,
       CAPTURE_INVALIDATED = 901 };
enum kind { FREE, DEVICE, PINNED, STREAM, EVENT, GRAPH, EXECUTABLE };
enum { OBJECTS = 256, STEPS = 64, RUN = 0, FORGET = 1 };

struct object;
struct step {
    enum { COPY, KERNEL, RECORD, WAIT, REPLAY } what;
    void *to;
    const void *from;
    size_t number; /* A copy's size, a kernel's number, or a count of steps to wait for. */
    int (*kernel)(size_t, int);
    struct object *other;
};

struct object {
    enum kind kind;
    char *memory;
    size_t size;
    struct step steps[STEPS]; /* A stream's are a ring. */
    size_t queued, done;
    struct object *capture, *stream; /* A stream's graph in the making; an event's stream. */
    int invalidated, timed;
    double time;
};

static struct object objects[OBJECTS];
static int initialised, context, capability[2] = {7, 2}, fault, in_kernel;
static long allocations, replays;
static __thread int depth;

#define NEED(condition, error) if (!(condition)) return error
#define NEED_CONTEXT NEED(depth, INVALID_CONTEXT)
#define NEED_HANDLE(handle, wanted) NEED_CONTEXT; NEED((handle) && (handle)->kind == wanted, INVALID_HANDLE)
#define EACH(each) for (struct object *each = objects; each < objects + OBJECTS; each++)

static int make(struct object **result, enum kind kind) {
    NEED_CONTEXT;
    EACH(each) if (each->kind == FREE) {
        memset(each, 0, sizeof *each);
        (*result = each)->kind = kind;
        return OK;
    }
    return NO_MEMORY;
}

static int holds(enum kind kind, const void *start, size_t size) {
    const char *first = start;
    EACH(each)
        if (each->kind == kind && each->memory <= first && first + size <= each->memory + each->size)
            return 1;
    return 0;
}

static void drain(struct object *stream, size_t count);

static void perform(struct step *step, int again) {
    struct timespec now;
    switch (step->what) {
    case COPY: memcpy(step->to, step->from, step->number); break;
    case WAIT: drain(step->other, step->number); break;
    case KERNEL:
        in_kernel = 1;
        if (step->kernel(step->number, RUN)) fault = LAUNCH_FAILED;
        in_kernel = 0;
        if (!again) step->kernel(step->number, FORGET);
        break;
    case RECORD:
        clock_gettime(CLOCK_MONOTONIC, &now);
        step->other->time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
        break;
    case REPLAY:
        for (size_t i = 0; i < step->other->queued; i++) perform(&step->other->steps[i], 1);
    }
}

static void drain(struct object *stream, size_t count) {
    while (stream->kind == STREAM && stream->done < count && stream->done < stream->queued) {
        struct step step = stream->steps[stream->done++ % STEPS];
        perform(&step, 0);
    }
}

/* A kernel is Python, whose garbage collector may free something in the middle of it. */
static void drain_all(void) { if (!in_kernel) EACH(each) drain(each, each->queued); }

static int enqueue(struct object *stream, struct step step) {
    NEED_HANDLE(stream, STREAM);
    if (stream->capture) stream = stream->capture;
    else if (stream->queued - stream->done == STEPS) drain(stream, stream->queued);
    stream->steps[stream->queued++ % STEPS] = step;
    return OK;
}

static int allocate(void **address, size_t size, enum kind kind) {
    struct object *block;
    NEED(size, INVALID_VALUE);
    int status = make(&block, kind);
    NEED(!status, status);
    *address = block->memory = mmap(0, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memset(block->memory, 0xff, block->size = size); /* New memory holds rubbish. */
    allocations++;
    return OK;
}

static int release(void *address, enum kind kind) {
    NEED_CONTEXT;
    drain_all(); /* Freeing waits for the device. */
    EACH(each) if (each->kind == kind && each->memory == address) {
        each->kind = FREE;
        return munmap(address, each->size) ? INVALID_VALUE : OK;
    }
    return INVALID_VALUE;
}

static int destroy(struct object *handle, enum kind kind) {
    NEED_HANDLE(handle, kind);
    drain_all();
    if (kind == GRAPH || kind == EXECUTABLE)
        for (struct step *step = handle->steps; step < handle->steps + handle->queued; step++)
            if (step->what == KERNEL) step->kernel(step->number, FORGET);
    handle->kind = FREE;
    return OK;
}

void double_set_gpu(int major, int minor) { capability[0] = major, capability[1] = minor; }
int double_has_context(void) { return depth; }
int double_holds(uint64_t address, size_t size) { return holds(DEVICE, (void *)address, size); }
long double_allocations(void) { return allocations; }
long double_replays(void) { return replays; }

int double_live_objects(void) {
    int count = 0;
    EACH(each) count += each->kind != FREE;
    return count;
}

int double_launch(struct object *stream, int (*kernel)(size_t, int), size_t number) {
    return enqueue(stream, (struct step){.what = KERNEL, .kernel = kernel, .number = number});
}

int cuInit(unsigned flags) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    NEED(!visible || *visible, NO_DEVICE);
    initialised = 1;
    return flags ? INVALID_VALUE : OK;
}

int cuGetErrorString(int error, const char **text) {
    *text = error == NO_DEVICE ? "no CUDA-capable device is detected" : "invalid argument";
    return OK;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = ordinal;
    return initialised ? OK : NOT_INITIALIZED;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    NEED(device == 0 && (attribute == 75 || attribute == 76), INVALID_VALUE);
    *value = capability[attribute - 75];
    return OK;
}

int cuDevicePrimaryCtxRetain(void **result, int device) {
    *result = &context;
    return device ? INVALID_VALUE : OK;
}

int cuCtxPushCurrent_v2(void *chosen) {
    NEED(chosen == &context, INVALID_CONTEXT);
    depth++;
    return OK;
}

int cuCtxPopCurrent_v2(void **popped) {
    NEED_CONTEXT;
    depth--;
    *popped = &context;
    return OK;
}

int cuMemAlloc_v2(void **address, size_t size) { return allocate(address, size, DEVICE); }
int cuMemFree_v2(void *address) { return release(address, DEVICE); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { return allocate(address, size, PINNED); }
int cuMemFreeHost(void *address) { return release(address, PINNED); }

/* A copy of pageable memory is made before the call returns. */
static int copy(void *to, const void *from, size_t size, struct object *stream, const void *host) {
    int status = enqueue(stream, (struct step){COPY, to, from, size});
    if (!status && host && !holds(PINNED, host, size)) drain(stream, stream->queued);
    return status;
}

int cuMemcpyHtoDAsync_v2(void *device, const void *host, size_t size, struct object *stream) {
    NEED(holds(DEVICE, device, size), INVALID_VALUE);
    return copy(device, host, size, stream, host);
}

int cuMemcpyDtoHAsync_v2(void *host, const void *device, size_t size, struct object *stream) {
    NEED(holds(DEVICE, device, size), INVALID_VALUE);
    return copy(host, device, size, stream, host);
}

int cuMemcpyDtoDAsync_v2(void *to, const void *from, size_t size, struct object *stream) {
    NEED(holds(DEVICE, to, size) && holds(DEVICE, from, size), INVALID_VALUE);
    return copy(to, from, size, stream, 0);
}

int cuStreamCreate(struct object **result, unsigned flags) {
    return flags > 1 ? INVALID_VALUE : make(result, STREAM);
}

int cuStreamDestroy_v2(struct object *stream) { return destroy(stream, STREAM); }

int cuStreamSynchronize(struct object *stream) {
    NEED_HANDLE(stream, STREAM);
    stream->invalidated = stream->capture != 0;
    NEED(!stream->capture, CAPTURE_UNSUPPORTED);
    drain(stream, stream->queued);
    return fault;
}

int cuStreamWaitEvent(struct object *stream, struct object *event, unsigned flags) {
    NEED_HANDLE(event, EVENT);
    NEED(event->stream, OK);
    return enqueue(stream, (struct step){.what = WAIT, .other = event->stream, .number = event->queued});
}

int cuEventCreate(struct object **result, unsigned flags) {
    NEED(flags == 0 || flags == 2, INVALID_VALUE);
    int status = make(result, EVENT);
    if (!status) (*result)->timed = !flags;
    return status;
}

int cuEventDestroy_v2(struct object *event) { return destroy(event, EVENT); }

int cuEventRecord(struct object *event, struct object *stream) {
    NEED_HANDLE(event, EVENT);
    int status = enqueue(stream, (struct step){.what = RECORD, .other = event});
    if (!status) event->stream = stream, event->queued = stream->queued, event->time = 0;
    return status;
}

int cuEventSynchronize(struct object *event) {
    NEED_HANDLE(event, EVENT);
    if (event->stream) drain(event->stream, event->queued);
    return fault;
}

int cuEventElapsedTime(float *milliseconds, struct object *start, struct object *end) {
    NEED(start->timed && end->timed && start->time && end->time, INVALID_HANDLE);
    *milliseconds = end->time - start->time;
    return OK;
}

int cuStreamBeginCapture_v2(struct object *stream, int mode) {
    NEED_HANDLE(stream, STREAM);
    NEED(!stream->capture, INVALID_VALUE);
    return make(&stream->capture, GRAPH);
}

int cuStreamEndCapture(struct object *stream, struct object **graph) {
    NEED_HANDLE(stream, STREAM);
    NEED(stream->capture, INVALID_VALUE);
    *graph = stream->capture;
    stream->capture = 0;
    NEED(stream->invalidated, OK);
    destroy(*graph, GRAPH);
    *graph = 0;
    stream->invalidated = 0;
    return CAPTURE_INVALIDATED;
}

/* CUDA 10's form, which later drivers keep. It takes over the graph's steps. */
int cuGraphInstantiate(struct object **result, struct object *graph, void *node, char *log, size_t size) {
    NEED_HANDLE(graph, GRAPH);
    int status = make(result, EXECUTABLE);
    NEED(!status, status);
    memcpy((*result)->steps, graph->steps, sizeof graph->steps);
    (*result)->queued = graph->queued;
    graph->queued = 0;
    return OK;
}

int cuGraphLaunch(struct object *graph, struct object *stream) {
    NEED_HANDLE(graph, EXECUTABLE);
    replays++;
    return enqueue(stream, (struct step){.what = REPLAY, .other = graph});
}

int cuGraphDestroy(struct object *graph) { return destroy(graph, GRAPH); }
int cuGraphExecDestroy(struct object *graph) { return destroy(graph, EXECUTABLE); }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    NEED_CONTEXT;
    *free = *total = (size_t)8 << 30;
    EACH(each) if (each->kind == DEVICE) *free -= each->size;
    return OK;
}
