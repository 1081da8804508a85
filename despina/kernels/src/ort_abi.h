/* The few entries of ONNX Runtime's append-only C ABI that we use. Its wheel ships no header.
 * scripts/checks/ort_abi.py compares every slot, offset and constant here with the real one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORT __attribute__((visibility("default")))

typedef struct OrtStatus OrtStatus;
typedef struct OrtValue OrtValue;
typedef struct OrtKernelInfo OrtKernelInfo;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtCustomOpDomain OrtCustomOpDomain;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtCustomOp OrtCustomOp;

enum { API_VERSION = 24, CUSTOM_OP_VERSION = 16 };
enum { TYPE_FLOAT = 1, TYPE_UINT8 = 2, TYPE_INT32 = 6, TYPE_INT64 = 7 };
enum { INVALID_ARGUMENT = 2, REQUIRED = 0, OPTIONAL = 1, DEFAULT_MEMORY = 0 };

/* X(slot in the OrtApi table, result, name, parameters) */
#define ORT_FUNCTIONS(X)                                                                         \
    X(0, OrtStatus *, CreateStatus, (int, const char *))                                         \
    X(26, OrtStatus *, CreateCustomOpDomain, (const char *, OrtCustomOpDomain **))               \
    X(27, OrtStatus *, CustomOpDomain_Add, (OrtCustomOpDomain *, const OrtCustomOp *))           \
    X(28, OrtStatus *, AddCustomOpDomain, (OrtSessionOptions *, OrtCustomOpDomain *))            \
    X(51, OrtStatus *, GetTensorMutableData, (OrtValue *, void **))                              \
    X(85, OrtStatus *, KernelInfoGetAttribute_float,                                             \
      (const OrtKernelInfo *, const char *, float *))                                            \
    X(86, OrtStatus *, KernelInfoGetAttribute_int64,                                             \
      (const OrtKernelInfo *, const char *, int64_t *))                                          \
    X(88, OrtStatus *, KernelContext_GetInputCount, (const OrtKernelContext *, size_t *))        \
    X(90, OrtStatus *, KernelContext_GetInput,                                                   \
      (const OrtKernelContext *, size_t, const OrtValue **))                                     \
    X(91, OrtStatus *, KernelContext_GetOutput,                                                  \
      (OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **))                        \
    X(274, OrtStatus *, KernelContext_ParallelFor,                                               \
      (const OrtKernelContext *, void (*)(void *, size_t), size_t, size_t, void *))              \
    X(414, OrtStatus *, GetTensorElementTypeAndShapeDataReference,                               \
      (const OrtValue *, int *, const int64_t **, size_t *))

typedef struct {
    void *const *(*GetApi)(uint32_t version);
} OrtApiBase;

struct OrtCustomOp {
    uint32_t version;
    void *CreateKernel;
    const char *(*GetName)(const OrtCustomOp *);
    const char *(*GetExecutionProviderType)(const OrtCustomOp *);
    int (*GetInputType)(const OrtCustomOp *, size_t);
    size_t (*GetInputTypeCount)(const OrtCustomOp *);
    int (*GetOutputType)(const OrtCustomOp *, size_t);
    size_t (*GetOutputTypeCount)(const OrtCustomOp *);
    void *KernelCompute;
    void (*KernelDestroy)(void *);
    int (*GetInputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetOutputCharacteristic)(const OrtCustomOp *, size_t);
    int (*GetInputMemoryType)(const OrtCustomOp *, size_t);
    void *GetVariadicInputMinArity;
    void *GetVariadicInputHomogeneity;
    void *GetVariadicOutputMinArity;
    void *GetVariadicOutputHomogeneity;
    OrtStatus *(*CreateKernelV2)(const OrtCustomOp *, const void *, const OrtKernelInfo *, void **);
    OrtStatus *(*KernelComputeV2)(void *, OrtKernelContext *);
    void *InferOutputShapeFn;
    void *GetStartVersion;
    void *GetEndVersion;
};
