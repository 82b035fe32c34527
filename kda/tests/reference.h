#pragma once

#include "tests/call.h"

// The recurrence, token by token, in double precision.

namespace tercet::kda::tests {

struct Expected {
  Values o;
  Values final_state;
  Values intermediate_states;  ///< all of them, however few the call has room for
};

Expected reference_forward(const Call& call);

/// The derivative, along `direction` in one input, of the loss whose gradients the call holds for its outputs.
/// It is a finite difference with an imaginary step, which subtracts nothing and so resolves the smallest gradients.
double reference_derivative(const Call& call, Input input, const Values& direction);

}  // namespace tercet::kda::tests
