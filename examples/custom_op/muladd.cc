#include "muladd.h"

#include <torch/library.h>

at::Tensor muladd(const at::Tensor& a, const at::Tensor& b, double c) {
  TORCH_CHECK(a.sizes() == b.sizes(), "the shapes differ: ", a.sizes(), " and ", b.sizes());
  return a.mul(b).add(c);
}

TORCH_LIBRARY(example, library) { library.def("muladd", &muladd); }
