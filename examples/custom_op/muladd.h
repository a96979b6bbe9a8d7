#pragma once

#include <ATen/core/Tensor.h>

// Returns a * b + c.
at::Tensor muladd(const at::Tensor& a, const at::Tensor& b, double c);
