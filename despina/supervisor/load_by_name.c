// Preloaded into tritonserver, so that a load may only name a model of its repository.
//
// Triton's load call can also carry a config and files, and a Python model is code. Triton's own
// restrictions cannot tell the two apart: they put every load in one group with the index of
// models, which a separate gateway needs. Both front ends load through this one function of
// Triton's public C API (tritonserver.h), so this stands in front of it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <string.h>

enum { TRITONSERVER_ERROR_UNSUPPORTED = 5 };

// Each returns a TRITONSERVER_Error, or NULL for success.
typedef void *NewError(int code, const char *message);
typedef void *Load(void *server, const char *name, const void **parameters, uint64_t count);

__attribute__((visibility("default"))) void *TRITONSERVER_ServerLoadModelWithParameters(
    void *server, const char *name, const void **parameters, uint64_t count) {
  if (count > 0 || name[0] == '.' || strchr(name, '/')) {
    NewError *new_error = (NewError *)dlsym(RTLD_NEXT, "TRITONSERVER_ErrorNew");
    return new_error(TRITONSERVER_ERROR_UNSUPPORTED,
                     "A load may only name a model of the repository, with no config or files. "
                     "despina serve --triton-unrestricted allows more.");
  }
  return ((Load *)dlsym(RTLD_NEXT, __func__))(server, name, parameters, count);
}
