#include "muladd.h"

#include <ATen/ops/full.h>

int main() {
  const at::Tensor result = muladd(at::full({4}, 2.0), at::full({4}, 3.0), 1);
  return result.equal(at::full({4}, 7.0)) ? 0 : 1;
}
