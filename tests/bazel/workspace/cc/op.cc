#include <c10/name.h>

extern "C" int op() { return c10::name("op"); }
