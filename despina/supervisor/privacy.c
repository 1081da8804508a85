// Preloaded into tritonserver, so that the machine's other users learn nothing from it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

// Every prompt passes through the Python backend's files in /dev/shm, which it makes
// world-readable with this call, whatever the umask.
__attribute__((visibility("default"))) int fchmod(int descriptor, mode_t mode) {
  typedef int Fchmod(int, mode_t);
  return ((Fchmod *)dlsym(RTLD_NEXT, __func__))(descriptor, mode & ~(S_IRWXG | S_IRWXO));
}

// Triton takes the key of its restricted APIs only as an argument, which anyone can read in the
// process list. So an argument `--from-environment=NAME` stands for the value of that variable.
// glibc passes main's arguments to a constructor. Without this library, Triton refuses to start.
__attribute__((constructor)) static void read_hidden_arguments(int count, char **arguments) {
  static const char PREFIX[] = "--from-environment=";
  for (int i = 1; i < count; i++) {
    if (strncmp(arguments[i], PREFIX, sizeof PREFIX - 1) != 0) continue;
    char *value = getenv(arguments[i] + sizeof PREFIX - 1);
    if (value) arguments[i] = value;
  }
}
