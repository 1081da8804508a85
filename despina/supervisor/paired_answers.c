// Preloaded into tritonserver, so that no request gets the answer to another.
//
// Triton's Python backend gives up on a model's process that is paused for a second. It fails the
// request in hand, but then takes the late answer for the next request's. So that failure ends
// Triton, and the supervisor starts it again. A decoupled model's answers name their requests.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

// From the first character, since a model's own errors may quote what a caller sent.
static const char *const GIVING_UP[] = {
    "Stub process '*_encoder_0*' is not healthy.",
    "Stub process '*_logits_0*' is not healthy.",
    "Stub process '*_vision_0*' is not healthy.",
    "Failed to obtain the health mutex.",
};

typedef const char *MessageOf(void *error);
typedef void *Send(void *response, uint32_t flags, void *error);

__attribute__((visibility("default"))) void *TRITONBACKEND_ResponseSend(void *response,
                                                                        uint32_t flags,
                                                                        void *error) {
  static Send *_Atomic send;
  if (!send) send = (Send *)dlsym(RTLD_NEXT, __func__);
  if (error) {
    const char *message = ((MessageOf *)dlsym(RTLD_NEXT, "TRITONSERVER_ErrorMessage"))(error);
    for (size_t i = 0; i < sizeof GIVING_UP / sizeof *GIVING_UP; i++)
      if (fnmatch(GIVING_UP[i], message, 0) == 0) {
        fprintf(stderr, "%s Its answers can no longer be trusted.\n", message);
        _exit(1);
      }
  }
  return send(response, flags, error);
}
