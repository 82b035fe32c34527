#pragma once

#include <cstddef>

#include "layer/params.h"

struct CUstream_st;

// The back ends, which calls.cpp chooses between. `sums` holds each worker's share of the weights' gradients, which
// are then added in a fixed order.

namespace tercet::kda::layer {

namespace cpu {

void run(const ConvolutionForward& call, int threads);
void run(const ConvolutionBackward& call, float* sums, int threads);
void run(const NormForward& call, int threads);
void run(const NormBackward& call, float* sums, int threads);
std::size_t count_sums(const Convolution& call);
std::size_t count_sums(const Norm& call);

}  // namespace cpu

namespace cuda {

void run(const ConvolutionForward& call, CUstream_st* stream);
void run(const ConvolutionBackward& call, float* sums, CUstream_st* stream);
void run(const NormForward& call, CUstream_st* stream);
void run(const NormBackward& call, float* sums, CUstream_st* stream);
std::size_t count_sums(const Convolution& call);
std::size_t count_sums(const Norm& call);

}  // namespace cuda

}  // namespace tercet::kda::layer
