#pragma once

#include <gtest/gtest.h>

#include "cpu/kernels.h"

namespace tercet::kda::tests {

/// Runs `check` once on each instruction set that this machine has.
template <typename Check>
void on_every_target(const Check& check) {
  for (const cpu::Kernels& kernels : cpu::supported_kernels()) {
    SCOPED_TRACE(kernels.target);
    cpu::activate(kernels);
    check();
  }
  cpu::activate(cpu::supported_kernels().front());
}

}  // namespace tercet::kda::tests
