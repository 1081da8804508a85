// Preloaded into tritonserver, so that Triton's own load call goes through the model manager.
//
// The manager then takes in the model's new versions, makes room and loads it with its companions,
// and Triton finds nothing left to do. It is sent the model's name, and answers with a refusal or
// with nothing.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { TRITONSERVER_ERROR_UNAVAILABLE = 4 };

// Each returns a TRITONSERVER_Error, or NULL for success.
typedef void *NewError(int code, const char *message);
typedef void *Load(void *server, const char *name, const void **parameters, uint64_t count);

static void ask(const char *path, const char *name, char *refusal, size_t size) {
  struct sockaddr_un address = {.sun_family = AF_UNIX};
  snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
  int line = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (connect(line, (struct sockaddr *)&address, sizeof address) == 0) {
    send(line, name, strlen(name), MSG_NOSIGNAL);
    shutdown(line, SHUT_WR);
    recv(line, refusal, size, MSG_WAITALL);
  }
  close(line);
}

__attribute__((visibility("default"))) void *TRITONSERVER_ServerLoadModelWithParameters(
    void *server, const char *name, const void **parameters, uint64_t count) {
  const char *path = getenv("_DESPINA_LOAD_SOCKET");
  char refusal[2048] = "";
  if (path && path[0] && count == 0) ask(path, name, refusal, sizeof refusal - 1);
  if (refusal[0]) {
    NewError *new_error = (NewError *)dlsym(RTLD_NEXT, "TRITONSERVER_ErrorNew");
    return new_error(TRITONSERVER_ERROR_UNAVAILABLE, refusal);
  }
  return ((Load *)dlsym(RTLD_NEXT, __func__))(server, name, parameters, count);
}
