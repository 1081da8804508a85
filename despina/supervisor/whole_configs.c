// Preloaded into tritonserver, so that a model whose config is whole loads 1.6 seconds sooner.
//
// To complete a config, the Python backend starts a throwaway process and then sleeps. Triton can
// turn that off only for all models, and a user's own may need it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// convert/templates.py sets this parameter.
static const char MARK[] = "\"DESPINA_IS_WHOLE\":";

// Each returns a TRITONSERVER_Error, or NULL for success.
typedef void *GetConfig(void *model, uint32_t version, void **message);
typedef void *Serialize(void *message, const char **json, size_t *size);
typedef void *Delete(void *message);
typedef void *ShouldComplete(void *model, bool *answer);
#define TRITON(Type, name) ((Type *)dlsym(RTLD_NEXT, name))

__attribute__((visibility("default"))) void *TRITONBACKEND_ModelAutoCompleteConfig(void *model,
                                                                                  bool *answer) {
  void *config, *error;
  const char *json;
  size_t size;
  if ((error = TRITON(ShouldComplete, __func__)(model, answer)) ||
      (error = TRITON(GetConfig, "TRITONBACKEND_ModelConfig")(model, 1, &config)))
    return error;
  error = TRITON(Serialize, "TRITONSERVER_MessageSerializeToJson")(config, &json, &size);
  if (!error && memmem(json, size, MARK, sizeof MARK - 1)) *answer = false;
  TRITON(Delete, "TRITONSERVER_MessageDelete")(config);
  return error;
}
