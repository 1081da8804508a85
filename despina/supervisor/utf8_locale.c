// Preloaded into Triton's Python stub. The stub starts Python in isolated mode, which ignores
// LANG and PYTHONUTF8 and so takes every file name and text file to be ASCII. Python does follow
// a locale that was set before it started.

#include <locale.h>

__attribute__((constructor)) static void use_utf8(void) { setlocale(LC_CTYPE, "C.UTF-8"); }
