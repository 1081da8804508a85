/* Stands in for ONNX Runtime under qemu, where a whole aarch64 Python would be slow to start. It is
 * linked with the operator library, and runs one node after another for tests/kernels/emulator.py:
 *
 *   at start  the supported instruction sets
 *   request   operator, [attribute: name, value], [input: rank, shape, bytes], number of outputs
 *   reply     error, [output: rank, shape, bytes], the first input's bytes, which may be a pool
 *
 * Numbers are int64. Bytes, strings and [lists] come after their length. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "operator.h"

typedef struct {
    int64_t size;
    char *data;
} Blob;

struct OrtValue {
    int64_t rank, shape[MAX_RANK];
    Blob bytes;
};

static struct {
    int64_t num_attributes, num_inputs, num_outputs;
    Blob names[64], values[64];
    OrtValue inputs[MAX_INPUTS], outputs[MAX_OUTPUTS];
} node;

static const OrtCustomOp *operators[64];
static int num_operators;

/* The part of the API that ort_abi.h lists */

static OrtStatus *CreateStatus(int code, const char *message) { return (void *)strdup(message); }
static OrtStatus *CreateCustomOpDomain(const char *name, OrtCustomOpDomain **made) { return NULL; }
static OrtStatus *AddCustomOpDomain(OrtSessionOptions *to, OrtCustomOpDomain *new) { return NULL; }

#define ANSWER(name, parameters, statement) \
    static OrtStatus *name parameters {     \
        statement;                          \
        return NULL;                        \
    }

ANSWER(CustomOpDomain_Add, (void *domain, const OrtCustomOp *op), operators[num_operators++] = op)
ANSWER(GetTensorMutableData, (OrtValue *value, void **data), *data = value->bytes.data)
ANSWER(GetTensorElementTypeAndShapeDataReference,
       (OrtValue *value, int *type, int64_t **shape, size_t *rank),
       (*shape = value->shape, *rank = value->rank))
ANSWER(KernelContext_GetInputCount, (void *context, size_t *count), *count = node.num_inputs)
ANSWER(KernelContext_GetInput, (void *context, size_t i, OrtValue **value),
       *value = node.inputs[i].rank ? &node.inputs[i] : NULL)
ANSWER(KernelContext_ParallelFor, (void *context, Worker *work, size_t count, size_t _, void *data),
       while (count) work(data, --count))

static OrtStatus *KernelContext_GetOutput(void *context, size_t i, const int64_t *shape,
                                          size_t rank, OrtValue **value) {
    OrtValue *output = *value = &node.outputs[i];
    *output = (OrtValue){.rank = rank, .bytes.size = sizeof(float)};
    for (size_t axis = 0; axis < rank; axis++)
        output->bytes.size *= output->shape[axis] = shape[axis];
    output->bytes.data = malloc(output->bytes.size);
    return NULL;
}

static OrtStatus *get_attribute(void *info, const char *name, void *value) {
    for (int64_t i = 0; i < node.num_attributes; i++)
        if (!strcmp(name, node.names[i].data)) {
            memcpy(value, node.values[i].data, node.values[i].size);
            return NULL;
        }
    return fail("there is no attribute %s", name);
}

#define KernelInfoGetAttribute_float get_attribute
#define KernelInfoGetAttribute_int64 get_attribute

static void *const *get_api(uint32_t version) {
#define SLOT(slot, result, name, parameters) [slot] = name,
    static void *const table[] = {ORT_FUNCTIONS(SLOT)};
    return table;
}

/* The conversation */

static void receive(void *data, size_t size) {
    if (fread(data, 1, size, stdin) != size) exit(0);
}

static int64_t receive_number(void) {
    int64_t number;
    receive(&number, sizeof number);
    return number;
}

/* It replaces what the blob held, and ends with a zero. */
static void receive_blob(Blob *blob) {
    blob->size = receive_number();
    blob->data = realloc(blob->data, blob->size + 1);
    receive(blob->data, blob->size);
    blob->data[blob->size] = 0;
}

static void receive_node(void) {
    node.num_attributes = receive_number();
    for (int64_t i = 0; i < node.num_attributes; i++) {
        receive_blob(&node.names[i]);
        receive_blob(&node.values[i]);
    }
    node.num_inputs = receive_number();
    for (OrtValue *input = node.inputs; input < node.inputs + node.num_inputs; input++) {
        input->rank = receive_number();
        receive(input->shape, input->rank * sizeof(int64_t));
        receive_blob(&input->bytes);
    }
    node.num_outputs = receive_number();
}

static void send_numbers(const int64_t *numbers, int64_t count) {
    fwrite(numbers, sizeof *numbers, count, stdout);
}

static void send_blob(Blob blob) {
    send_numbers(&blob.size, 1);
    fwrite(blob.data, 1, blob.size, stdout);
}

static OrtStatus *run_node(const char *name) {
    for (int i = 0; i < num_operators; i++) {
        const OrtCustomOp *op = operators[i];
        if (strcmp(name, op->GetName(op))) continue;
        void *kernel;
        TRY(op->CreateKernelV2(op, NULL, NULL, &kernel));
        return op->KernelComputeV2(kernel, NULL);
    }
    return fail("there is no operator %s", name);
}

OrtStatus *RegisterCustomOps(OrtSessionOptions *options, const OrtApiBase *base);

int main(void) {
    RegisterCustomOps(NULL, &(OrtApiBase){get_api});
    send_numbers(&(int64_t){despina_supported_isas()}, 1);
    for (Blob name = {0};;) {
        fflush(stdout);
        receive_blob(&name);
        receive_node();
        char *error = (char *)run_node(name.data);
        send_blob((Blob){error ? strlen(error) : 0, error});
        if (error) continue;
        for (OrtValue *output = node.outputs; output < node.outputs + node.num_outputs; output++) {
            send_numbers(&output->rank, 1);
            send_numbers(output->shape, output->rank);
            send_blob(output->bytes);
            free(output->bytes.data);
        }
        send_blob(node.inputs[0].bytes);
    }
}
