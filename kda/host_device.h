#pragma once

// Marks logic that the CPU and the GPU share, so that it is written once and tested without a GPU.
#ifdef __CUDACC__
#define TERCET_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TERCET_HOST_DEVICE inline
#endif
