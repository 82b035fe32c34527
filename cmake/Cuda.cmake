# Sets TERCET_HAS_CUDA and TERCET_CUTLASS_INCLUDE_DIR, and enables the CUDA language where the toolchain allows.

set(TERCET_MINIMUM_CUDA 12.3)
set(TERCET_GPUS native CACHE STRING "GPUs that get machine code of the portable kernels: native, or such as 80,90,100,120")

# Sets `result` to the reason why the CUDA kernels cannot be built; to nothing if they can.
function(tercet_find_cuda_obstacle result)
  find_program(CMAKE_CUDA_COMPILER NAMES $ENV{CUDACXX} nvcc HINTS ENV CUDA_HOME ENV CUDA_PATH PATHS /usr/local/cuda
               PATH_SUFFIXES bin)
  if(NOT CMAKE_CUDA_COMPILER)
    set(${result} "nvcc was not found" PARENT_SCOPE)
    return()
  endif()

  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE banner ERROR_QUIET)
  string(REGEX MATCH "release ([0-9]+\\.[0-9]+)" _ "${banner}")
  if(NOT CMAKE_MATCH_1 VERSION_GREATER_EQUAL TERCET_MINIMUM_CUDA)
    set(${result} "${CMAKE_CUDA_COMPILER} is CUDA ${CMAKE_MATCH_1}, older than ${TERCET_MINIMUM_CUDA}" PARENT_SCOPE)
    return()
  endif()

  # nvcc refuses host compilers that are too new for it, and drops C++20 with those that are too old.
  set(probe "${CMAKE_CURRENT_BINARY_DIR}/cuda_probe.cu")
  file(WRITE "${probe}" "#include <concepts>\ntemplate <std::integral T> __global__ void probe(T) {}\n")
  execute_process(
    COMMAND "${CMAKE_CUDA_COMPILER}" -ccbin "${CMAKE_CUDA_HOST_COMPILER}" -std=c++20 -arch=sm_90a -ptx "${probe}"
            -o "${probe}.ptx"
    RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
  if(failed)
    set(${result} "nvcc cannot compile C++20 with ${CMAKE_CUDA_HOST_COMPILER} (CUDAHOSTCXX chooses another):\n${log}"
        PARENT_SCOPE)
    return()
  endif()

  tercet_find_python_package(cutlass_package cutlass_library)
  find_path(TERCET_CUTLASS_INCLUDE_DIR cute/tensor.hpp HINTS "${cutlass_package}/source/include"
            DOC "CUTLASS's include folder")
  if(NOT TERCET_CUTLASS_INCLUDE_DIR)
    set(${result} "CUTLASS's headers were not found (install nvidia-cutlass with pip, or set TERCET_CUTLASS_INCLUDE_DIR)"
        PARENT_SCOPE)
    return()
  endif()
  set(${result} "" PARENT_SCOPE)
endfunction()

function(tercet_report_cpu_only level reason)
  message(${level} "Tercet: building for the CPU only, because ${reason}")
  file(WRITE "${PROJECT_BINARY_DIR}/why_no_cuda.txt" "${reason}") # for ./test's list of what it skipped
endfunction()

set(TERCET_HAS_CUDA OFF)
if(NOT TERCET_CUDA)
  tercet_report_cpu_only(STATUS "TERCET_CUDA is ${TERCET_CUDA}")
  return()
endif()

if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
  set(CMAKE_CUDA_HOST_COMPILER "$ENV{CUDAHOSTCXX}")
elseif(NOT CMAKE_CUDA_HOST_COMPILER)
  set(CMAKE_CUDA_HOST_COMPILER "${CMAKE_CXX_COMPILER}")
endif()
tercet_find_cuda_obstacle(obstacle)
if(obstacle)
  string(TOUPPER "${TERCET_CUDA}" cuda_choice)
  if(NOT cuda_choice STREQUAL "AUTO")
    message(FATAL_ERROR "TERCET_CUDA is ${TERCET_CUDA}, but ${obstacle}")
  endif()
  tercet_report_cpu_only(WARNING "${obstacle}")
  return()
endif()

set(TERCET_HAS_CUDA ON)
set(CMAKE_CUDA_ARCHITECTURES 90a-real)
# The static runtime looks the driver up when it is first called, so the library also loads where there is none.
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2) # Debian 12's CMake does not know nvcc's flag for C++20
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_STANDARD_REQUIRED ON)
find_package(CUDAToolkit REQUIRED)

if(TERCET_GPUS STREQUAL "native")
  string(REGEX MATCHALL "[89][0-9]|1[0-9][0-9]" TERCET_PORTABLE_GPUS "${CMAKE_CUDA_ARCHITECTURES_NATIVE}")
else()
  string(REPLACE "," ";" TERCET_PORTABLE_GPUS "${TERCET_GPUS}")
endif()
if(NOT TERCET_PORTABLE_GPUS)
  set(TERCET_PORTABLE_GPUS 80)
endif()

# tercet_portable_cuda(TARGET [ARCHITECTURES...]) compiles once, for compute capability 8.0. That becomes machine code
# for TERCET_GPUS and the further architectures; the driver translates it for any other GPU when it is first used.
function(tercet_portable_cuda target)
  set(architectures ${TERCET_PORTABLE_GPUS} ${ARGN})
  list(REMOVE_DUPLICATES architectures)
  list(TRANSFORM architectures PREPEND -gencode=arch=compute_80,code=sm_)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_compile_options(
    ${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${architectures};-gencode=arch=compute_80,code=compute_80>")
endfunction()

message(STATUS "Tercet: building with CUDA ${CUDAToolkit_VERSION} for the CPU, for Hopper, and portably for GPUs of "
               "compute capability ${TERCET_PORTABLE_GPUS}")
