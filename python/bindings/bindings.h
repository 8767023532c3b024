#pragma once

#include <nanobind/nanobind.h>

namespace nb = nanobind;

namespace tenon {

void bind_engine(nb::module_& module);
void bind_operators(nb::module_& module);

}  // namespace tenon
