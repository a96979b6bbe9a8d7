extern "C" int op(), open_call_cusolverCreate();

// The second reaches libraries that torch opens late, from other wheels.
int main() { return op() == 1 && open_call_cusolverCreate() == 1 ? 0 : 1; }
