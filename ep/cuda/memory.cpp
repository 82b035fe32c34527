#include "transport/memory.h"

#include <cuda.h>
#include <fcntl.h>

#include <cstdint>
#include <string>

#include "cuda/runtime.h"

namespace tercet::ep::cuda {
namespace {

void require(CUresult result, const char* step, std::size_t bytes) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = "unknown error";
  TERCET_DRIVER(cuGetErrorString)(result, &cause);
  throw std::runtime_error(std::string("cannot ") + step + " " + std::to_string(bytes) +
                           " bytes of shareable GPU memory: " + (cause == nullptr ? "unknown error" : cause));
}

CUmemAllocationProp shareable_on_this_device() {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = device_index();
  return properties;
}

/// Reserved addresses, of which a prefix is mapped.
class AddressRange {
 public:
  AddressRange(std::size_t chunk_bytes, std::size_t chunks) : chunk_bytes_(chunk_bytes), bytes_(chunk_bytes * chunks) {
    require(TERCET_DRIVER(cuMemAddressReserve)(&start_, bytes_, 0, 0, 0), "find addresses for", bytes_);
  }
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;

  // Failures are ignored: at exit the driver may be gone already.
  ~AddressRange() {
    int current = device_;
    cudaGetDevice(&current);
    cudaSetDevice(device_);
    cudaDeviceSynchronize();  // as cudaFree does, since kernels may still use the memory
    for (std::size_t offset = 0; offset < mapped_; offset += chunk_bytes_) unmap_(start_ + offset, chunk_bytes_);
    free_(start_, bytes_);
    cudaSetDevice(current);
  }

  void append(int descriptor) {
    CUmemGenericAllocationHandle handle{};
    void* shareable = reinterpret_cast<void*>(std::intptr_t{descriptor});  // NOLINT(performance-no-int-to-ptr)
    require(TERCET_DRIVER(cuMemImportFromShareableHandle)(&handle, shareable, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
            "import", chunk_bytes_);
    const CUresult result = TERCET_DRIVER(cuMemMap)(start_ + mapped_, chunk_bytes_, 0, handle, 0);
    TERCET_DRIVER(cuMemRelease)(handle);
    require(result, "map", chunk_bytes_);
    mapped_ += chunk_bytes_;
  }

  std::byte* open() const {
    const CUmemAccessDesc access{shareable_on_this_device().location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    require(TERCET_DRIVER(cuMemSetAccess)(start_, bytes_, &access, 1), "give this GPU access to", bytes_);
    return reinterpret_cast<std::byte*>(start_);  // NOLINT(performance-no-int-to-ptr)
  }

 private:
  decltype(cuMemUnmap)* unmap_ = TERCET_DRIVER(cuMemUnmap);
  decltype(cuMemAddressFree)* free_ = TERCET_DRIVER(cuMemAddressFree);
  int device_ = device_index();
  std::size_t chunk_bytes_;
  std::size_t bytes_;
  std::size_t mapped_ = 0;
  CUdeviceptr start_ = 0;
};

}  // namespace

std::size_t granularity() {
  const CUmemAllocationProp properties = shareable_on_this_device();
  std::size_t bytes = 0;
  require(TERCET_DRIVER(cuMemGetAllocationGranularity)(&bytes, &properties, CU_MEM_ALLOC_GRANULARITY_RECOMMENDED),
          "size even", 1);
  return bytes;
}

int allocate_shareable(std::size_t bytes) {
  const CUmemAllocationProp properties = shareable_on_this_device();
  CUmemGenericAllocationHandle handle{};
  require(TERCET_DRIVER(cuMemCreate)(&handle, bytes, &properties, 0), "allocate", bytes);
  int descriptor = -1;
  const CUresult result =
      TERCET_DRIVER(cuMemExportToShareableHandle)(&descriptor, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  TERCET_DRIVER(cuMemRelease)(handle);
  require(result, "export", bytes);
  fcntl(descriptor, F_SETFD, FD_CLOEXEC);
  return descriptor;
}

Mapping map_shareable(std::size_t bytes, std::span<const int> descriptors) {
  const auto range = std::make_shared<AddressRange>(bytes, descriptors.size());
  for (const int descriptor : descriptors) range->append(descriptor);
  return {range, range->open()};
}

}  // namespace tercet::ep::cuda
