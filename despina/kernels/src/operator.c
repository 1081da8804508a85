/* Presents each `Operator` to ONNX Runtime. This is the only file that calls its C API. */
#include "operator.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

extern const Operator paged_attention, rotary_angles, packed_matmul, hadamard, low_rank_update,
    short_conv, gated_delta_scan, mamba2_scan, router, float_experts, packed_experts,
    encoder_attention, packed_gather, float_head_matmul, packed_head_matmul;
static const Operator *const OPERATORS[] = {
    &paged_attention, &rotary_angles, &packed_matmul, &hadamard, &low_rank_update, &short_conv,
    &gated_delta_scan, &mamba2_scan, &router, &float_experts, &packed_experts, &encoder_attention,
    &packed_gather, &float_head_matmul, &packed_head_matmul,
};
enum { NUM_OPERATORS = sizeof OPERATORS / sizeof *OPERATORS };

#define DECLARE(slot, result, name, parameters) result(*name) parameters;
static struct {
    ORT_FUNCTIONS(DECLARE)
} ort;

OrtStatus *fail(const char *format, ...) {
    char message[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    return ort.CreateStatus(INVALID_ARGUMENT, message);
}

/* Tensors */

static OrtStatus *read_input(OrtKernelContext *context, size_t index, Tensor *tensor) {
    const OrtValue *value;
    TRY(ort.KernelContext_GetInput(context, index, &value));
    if (!value) return NULL;
    int type;
    const int64_t *shape;
    size_t rank;
    TRY(ort.GetTensorElementTypeAndShapeDataReference(value, &type, &shape, &rank));
    REQUIRE(rank >= 1 && rank <= MAX_RANK, "an input has %zu axes, not 1 to %d", rank, MAX_RANK);
    tensor->rank = rank;
    tensor->size = 1;
    for (size_t axis = 0; axis < rank; axis++) tensor->size *= tensor->shape[axis] = shape[axis];
    return ort.GetTensorMutableData((OrtValue *)value, &tensor->data);
}

OrtStatus *require_size(const Tensor *inputs, int index, int64_t size) {
    REQUIRE(!inputs[index].rank || inputs[index].size == size, "input %d must have %ld values",
            index, size);
    return NULL;
}

OrtStatus *require_rows(const Tensor *inputs, int index, int64_t rows, int64_t width) {
    const Tensor *input = &inputs[index];
    REQUIRE(!input->rank || (last_axis(input) == width && input->size == rows * width),
            "input %d must be [%ld, %ld]", index, rows, width);
    return NULL;
}

OrtStatus *make_output(OrtKernelContext *context, size_t index, const Tensor *like, int64_t width,
                       float **data) {
    Tensor output = *like;
    output.shape[output.rank - 1] = width;
    OrtValue *value;
    TRY(ort.KernelContext_GetOutput(context, index, output.shape, output.rank, &value));
    REQUIRE(value, "the node lacks output %zu", index);
    return ort.GetTensorMutableData(value, (void **)data);
}

/* Scratch and threads */

static pthread_key_t scratch_key;

OrtStatus *borrow_scratch(size_t bytes, char **scratch) {
    static _Thread_local size_t capacity;
    if (bytes > capacity) {
        free(pthread_getspecific(scratch_key));
        void *memory = aligned_alloc(CACHE_LINE, ROUND_UP(bytes, CACHE_LINE));
        pthread_setspecific(scratch_key, memory);
        capacity = memory ? bytes : 0;
        REQUIRE(memory, "out of memory for %zu bytes of scratch", bytes);
    }
    *scratch = pthread_getspecific(scratch_key);
    return NULL;
}

OrtStatus *call_workers(OrtKernelContext *context, Worker *worker, void *shared, int64_t count) {
    return ort.KernelContext_ParallelFor(context, worker, count, 0, shared);
}

/* The callbacks of an OrtCustomOp */

typedef struct {
    OrtCustomOp callbacks;
    const Operator *op;
} Registered;

typedef struct {
    const Operator *op;
    _Alignas(int64_t) char config[];
} Kernel;

static const Operator *unwrap(const OrtCustomOp *op) { return ((const Registered *)op)->op; }
static const char *get_name(const OrtCustomOp *op) { return unwrap(op)->name; }
static const char *get_provider(const OrtCustomOp *op) { return "CPUExecutionProvider"; }
static int input_type(const OrtCustomOp *op, size_t i) { return unwrap(op)->input_types[i]; }
static int input_memory(const OrtCustomOp *op, size_t i) { return DEFAULT_MEMORY; }
static int output_type(const OrtCustomOp *op, size_t i) { return unwrap(op)->output_types[i]; }
static int output_need(const OrtCustomOp *op, size_t i) { return i ? OPTIONAL : REQUIRED; }

static int input_need(const OrtCustomOp *op, size_t i) {
    return i < unwrap(op)->num_required_inputs ? REQUIRED : OPTIONAL;
}

static size_t count_types(const int *types) {
    size_t count = 0;
    while (types[count]) count++;
    return count;
}

static size_t num_inputs(const OrtCustomOp *op) { return count_types(unwrap(op)->input_types); }
static size_t num_outputs(const OrtCustomOp *op) { return count_types(unwrap(op)->output_types); }

static OrtStatus *read_attribute(const OrtKernelInfo *info, const Attribute *field, void *value) {
    if (field->is_float) return ort.KernelInfoGetAttribute_float(info, field->name, value);
    TRY(ort.KernelInfoGetAttribute_int64(info, field->name, value));
    int64_t number = *(int64_t *)value;
    REQUIRE(number >= field->min && number <= field->max, "%s is %ld, outside %ld to %ld",
            field->name, number, field->min, field->max);
    return NULL;
}

static OrtStatus *create_kernel(const OrtCustomOp *registered, const void *api,
                                const OrtKernelInfo *info, void **created) {
    const Operator *op = unwrap(registered);
    Kernel *kernel = calloc(1, sizeof(Kernel) + op->config_size);
    REQUIRE(kernel, "out of memory");
    kernel->op = op;
    OrtStatus *status = NULL;
    for (const Attribute *field = op->attributes; field->name && !status; field++)
        status = read_attribute(info, field, kernel->config + field->offset);
    if (status) free(kernel);
    *created = status ? NULL : kernel;
    return status;
}

static OrtStatus *compute(void *created, OrtKernelContext *context) {
    const Kernel *kernel = created;
    Tensor inputs[MAX_INPUTS] = {0};
    size_t count;
    TRY(ort.KernelContext_GetInputCount(context, &count));
    for (size_t i = 0; i < MIN(count, MAX_INPUTS); i++) TRY(read_input(context, i, &inputs[i]));
    running_operator = kernel->op->name;
    return kernel->op->compute(kernel->config, inputs, context);
}

static const OrtCustomOp CALLBACKS = {
    .version = CUSTOM_OP_VERSION,
    .GetName = get_name,
    .GetExecutionProviderType = get_provider,
    .GetInputType = input_type,
    .GetInputTypeCount = num_inputs,
    .GetOutputType = output_type,
    .GetOutputTypeCount = num_outputs,
    .KernelDestroy = free,
    .GetInputCharacteristic = input_need,
    .GetOutputCharacteristic = output_need,
    .GetInputMemoryType = input_memory,
    .CreateKernelV2 = create_kernel,
    .KernelComputeV2 = compute,
};

/* One domain serves every session, and lives as long as the process. */
static OrtStatus *open_domain(const OrtApiBase *base, OrtCustomOpDomain **opened) {
    static Registered registered[NUM_OPERATORS];
    void *const *table = base->GetApi(API_VERSION);
#define LOOK_UP(slot, result, name, parameters) ort.name = (result(*) parameters)table[slot];
    ORT_FUNCTIONS(LOOK_UP)
    REQUIRE(!pthread_key_create(&scratch_key, free), "out of thread-local keys");
    OrtCustomOpDomain *domain;
    TRY(ort.CreateCustomOpDomain("ai.despina", &domain));
    for (int i = 0; i < NUM_OPERATORS; i++) {
        registered[i] = (Registered){CALLBACKS, OPERATORS[i]};
        TRY(ort.CustomOpDomain_Add(domain, &registered[i].callbacks));
    }
    *opened = domain;
    return NULL;
}

EXPORT OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static OrtCustomOpDomain *domain;
    pthread_mutex_lock(&lock);
    OrtStatus *status = domain ? NULL : open_domain(base, &domain);
    pthread_mutex_unlock(&lock);
    return status ? status : ort.AddCustomOpDomain(options, domain);
}
