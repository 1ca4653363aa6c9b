/* One card, whose memory is the host's and whose streams are always done. Kernels are handed to launch.py.
   build.py adds the functions that need to do nothing. Each returns 0 for success. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { TO_DEVICE = 1, TO_HOST = 2 };
enum { ND = 2, FRACTAL_NZ = 29 };
enum { COMPLEX128 = 17 };
enum { INFINITIES, BF16, JIT_COMPILE };
enum { TENSOR, SCALAR, INTS, FLOATS, BOOLS, LIST, TEXT, INT, FLOAT }; /* operands.py has the same kinds and layout */

typedef struct Operand {
    int64_t kind, count, dtype, offset, bytes;
    char *data, *name;
    int64_t *items, *strides;
    struct Operand *next;
} Operand;

static void *copied(const void *source, size_t bytes) { return memcpy(calloc(bytes + 16, 1), source, bytes); }

static Operand *operand(int kind, const void *items, int64_t count, size_t width) {
    return copied(&(Operand){.kind = kind, .count = count, .items = copied(items, count * width)}, sizeof(Operand));
}

static int release(Operand *each) {
    if (!each) return 0;
    for (int64_t i = 0; each->kind == LIST && i < each->count; i++) release((Operand *)each->items[i]);
    release(each->next);
    free(each->items), free(each->strides), free(each->name), free(each);
    return 0;
}

/* The way to Python. The process is an interpreter, so these are found in it. */
int PyGILState_Ensure(void), PyRun_SimpleString(const char *);
void PyGILState_Release(int);
int (*cardless_kernel)(const char *, const int64_t *, const double *);

/* The differential reads these: how often the host has fetched something, and how often it has sent something straight
   after it fetched more than one number. */
int64_t cardless_downloads, cardless_round_trips;
static int last_was_download;

int cardless_launch(const char *name, const int64_t *words, const double *reals) {
    last_was_download = 0;
    if (!cardless_kernel) {
        int state = PyGILState_Ensure();
        PyRun_SimpleString("exec(\"import os, sys; sys.path.append(os.environ['CARDLESS_ROOT']);"
                           "import cardless.launch; sys.path.pop()\", {})");
        PyGILState_Release(state);
    }
    return cardless_kernel ? cardless_kernel(name, words, reals) : 1;
}

/* What the card says of itself */
#define ANSWER(name, type, value, ...) int name(__VA_ARGS__ type *answer) { *answer = value; return 0; }
#define BOTH int first, int second,
static char context;
const char *aclrtGetSocName(void) { return getenv("CARDLESS_CHIP"); }
const char *aclGetRecentErrMsg(void) { return "The stand-in runtime did not compute this kernel."; }
int aclsysGetVersionStr(const char *part, char *text) { return !strcpy(text, "9.1.0"); }
int aclsysGetCANNVersion(int part, char *text) { return aclsysGetVersionStr("", text); }
ANSWER(aclrtGetDeviceCount, uint32_t, 1)
ANSWER(aclrtGetDevice, int32_t, 0)
ANSWER(aclrtGetCurrentContext, void *, &context)
ANSWER(aclrtGetLogicDevIdByUserDevId, int32_t, card, int32_t card,)
ANSWER(aclrtGetPrimaryCtxState, int32_t, 1, int32_t card, uint32_t *flags,)
ANSWER(aclGetCannAttribute, int32_t, which == JIT_COMPILE || !strstr(aclrtGetSocName(), "310"), int which,)
ANSWER(aclGetDeviceCapability, int64_t, 24, BOTH)
ANSWER(aclrtGetDeviceInfo, int64_t, 24, BOTH)
ANSWER(aclrtGetSysParamOpt, int64_t, 0, int which,)
int aclrtGetMemInfo(int kind, size_t *unused, size_t *total) { *unused = *total = 32ul << 30; return 0; }
int aclGetCannAttributeList(const int **attributes, size_t *count) {
    static const int all[] = {INFINITIES, BF16, JIT_COMPILE};
    *attributes = all, *count = 3;
    return 0;
}
/* The only option that torch_npu reads is jit_compile, which CANN turns on for the 310 series. */
size_t aclGetCompileoptSize(int which) { return 16; }
int aclGetCompileopt(int which, char *text, size_t room) {
    return !strcpy(text, strstr(aclrtGetSocName(), "310") ? "enable" : "disable");
}

/* Memory */
#define MALLOC(name) int name(void **block, size_t bytes) { return posix_memalign(block, 512, bytes + 512); }
MALLOC(aclrtMalloc) MALLOC(aclrtMallocAlign32) MALLOC(aclrtMallocHost) MALLOC(aclrtMallocHostWithCfg)
#define FREE(name) int name(void *block) { free(block); return 0; }
FREE(aclrtFree) FREE(aclrtFreeHost)
#define MEMSET(name) int name(void *to, size_t room, int byte, size_t bytes) { return !memset(to, byte, bytes); }
MEMSET(aclrtMemset) MEMSET(aclrtMemsetAsync)
#define MEMCPY(name) \
    int name(void *to, size_t room, const void *from, size_t bytes, int way) { \
        cardless_downloads += way == TO_HOST, cardless_round_trips += way == TO_DEVICE && last_was_download; \
        last_was_download = way == TO_HOST && bytes > 16; \
        memmove(to, from, bytes); \
        return 0; \
    }
MEMCPY(aclrtMemcpy) MEMCPY(aclrtMemcpyAsync) MEMCPY(aclrtMemcpyAsyncWithCondition)

/* Streams and events */
ANSWER(aclrtCreateStream, void *, malloc(1))
ANSWER(aclrtCreateStreamWithConfig, void *, malloc(1))
ANSWER(aclrtCreateEventWithFlag, void *, malloc(1))
ANSWER(aclrtCreateEventExWithFlag, void *, malloc(1))
ANSWER(aclrtQueryEventStatus, int, 1, void *event,)
ANSWER(aclrtQueryEventWaitStatus, int, 0, void *event,)
ANSWER(aclrtStreamQuery, int, 0, void *stream,)
ANSWER(aclrtStreamGetId, int, 0, void *stream,)
ANSWER(aclmdlRICaptureGetInfo, int, 0, void *stream,)
ANSWER(aclrtEventElapsedTime, float, 0)
/* Nothing is queued, so nothing can be captured, or called back later. */
#define NOT_COMPUTED(name) int name(void) { return cardless_launch(#name, NULL, NULL); }
NOT_COMPUTED(aclmdlRICaptureBegin) NOT_COMPUTED(aclrtLaunchCallback) NOT_COMPUTED(aclrtLaunchHostFunc)
NOT_COMPUTED(aclrtLaunchKernelWithHostArgs) NOT_COMPUTED(rtKernelLaunch)

/* The operands of aclnn kernels. A format is only a label: the elements stay in plain order. */
Operand *aclCreateTensor(const int64_t *shape, uint64_t rank, int dtype, const int64_t *strides, int64_t offset,
                         int format, const int64_t *stored_shape, uint64_t stored_rank, char *data) {
    Operand *tensor = operand(TENSOR, shape, rank, 8);
    tensor->dtype = dtype, tensor->offset = offset, tensor->data = data;
    tensor->strides = strides ? copied(strides, rank * 8) : NULL;
    return tensor;
}
Operand *aclCreateScalar(const void *value, int dtype) {
    Operand *scalar = operand(SCALAR, value, 1, dtype == COMPLEX128 ? 16 : 8);
    scalar->dtype = dtype;
    return scalar;
}
#define DESTROY(name) int aclDestroy##name(Operand *each) { return release(each); }
#define ARRAY(name, kind, width) DESTROY(name) \
    Operand *aclCreate##name(const void *items, uint64_t count) { return operand(kind, items, count, width); }
DESTROY(Tensor) DESTROY(Scalar)
ARRAY(IntArray, INTS, 8) ARRAY(FloatArray, FLOATS, 4) ARRAY(BoolArray, BOOLS, 1)
ARRAY(TensorList, LIST, 8) ARRAY(ScalarList, LIST, 8)

/* A kernel such as nonzero decides the shape of its result. */
int aclGetViewShape(const Operand *tensor, int64_t **shape, uint64_t *rank) {
    cardless_downloads++;
    *shape = copied(tensor->items, tensor->count * 8), *rank = tensor->count;
    return 0;
}

int aclnnNpuFormatCastCalculateSizeAndFormat(const Operand *tensor, int format, int dtype, int64_t **shape,
                                             uint64_t *rank, int *given) {
    int64_t n = tensor->count, *sizes = tensor->items;
    if (format != ND && (format != FRACTAL_NZ || n < 2)) /* then torch_npu takes an older kernel, where there are any */
        return strstr(aclrtGetSocName(), "950") ? cardless_launch(__func__, NULL, NULL) : 1;
    *shape = copied(sizes, n * 8), *rank = n, *given = format;
    if (format == FRACTAL_NZ) {
        int64_t blocks[] = {(sizes[n - 1] + 15) / 16, (sizes[n - 2] + 15) / 16, 16, 16};
        memcpy(*shape + n - 2, blocks, sizeof blocks), *rank += 2;
    }
    return 0;
}

/* The older kernels, which take tensors by position and everything else as named attributes. */
DESTROY(TensorDesc) DESTROY(DataBuffer)
Operand *aclCreateTensorDesc(int dtype, int rank, const int64_t *shape, int format) {
    return aclCreateTensor(shape, rank < 0 ? 0 : rank, dtype, NULL, 0, format, NULL, 0, NULL);
}
Operand *aclCreateDataBuffer(char *data, size_t bytes) {
    return copied(&(Operand){.data = data, .bytes = bytes}, sizeof(Operand));
}
size_t aclGetTensorDescNumDims(const Operand *tensor) { return cardless_downloads++, tensor->count; }
ANSWER(aclGetTensorDescDimV2, int64_t, tensor->items[axis], const Operand *tensor, size_t axis,)

Operand *aclopCreateAttr(void) { return calloc(1, sizeof(Operand)); }
void aclopDestroyAttr(Operand *attributes) { release(attributes); }
static int attach(Operand *attributes, const char *name, Operand *value) {
    value->name = strdup(name), value->next = attributes->next, attributes->next = value;
    return 0;
}
#define ATTRIBUTE(suffix, made, ...) \
    int aclopSetAttr##suffix(Operand *to, const char *name, __VA_ARGS__) { return attach(to, name, made); }
ATTRIBUTE(Bool, operand(INT, &(int64_t){value}, 1, 8), uint8_t value)
ATTRIBUTE(DataType, operand(INT, &(int64_t){value}, 1, 8), int value)
ATTRIBUTE(Int, operand(INT, &value, 1, 8), int64_t value)
ATTRIBUTE(Float, operand(FLOAT, &value, 1, 4), float value)
ATTRIBUTE(String, operand(TEXT, value, strlen(value), 1), const char *value)
ATTRIBUTE(ListInt, operand(INTS, values, count, 8), int count, const void *values)
ATTRIBUTE(ListFloat, operand(FLOATS, values, count, 4), int count, const void *values)
ATTRIBUTE(ListBool, operand(BOOLS, values, count, 1), int count, const void *values)

static Operand bound(int count, Operand **tensors, Operand **buffers) {
    for (int i = 0; i < count; i++)
        if (tensors[i] && buffers[i]) tensors[i]->data = buffers[i]->data, tensors[i]->bytes = buffers[i]->bytes;
    return (Operand){.kind = LIST, .count = count, .items = (int64_t *)tensors};
}
#define EXECUTE(symbol) \
    int symbol(const char *name, int n, Operand **inputs, Operand **input_buffers, int m, Operand **outputs, \
               Operand **output_buffers, Operand *attributes) { \
        Operand given = bound(n, inputs, input_buffers), wanted = bound(m, outputs, output_buffers); \
        return cardless_launch(name, (int64_t[]){(int64_t)&given, (int64_t)&wanted, (int64_t)attributes}, NULL); \
    }
EXECUTE(aclopCompileAndExecute) EXECUTE(aclopCompileAndExecuteV2)
