#pragma once

#include <filesystem>

#include "common/tool.h"
#include "image/blob_store.h"
#include "image/image_store.h"
#include "image/reference.h"

// Each brings an image's blobs into the store. `scratch` is an empty folder in the same cache.
namespace tercet::sandbox {

Manifest pull_image(const RegistryReference& reference, const RegistryLogin& login, const BlobStore& blobs,
                    const std::filesystem::path& scratch, const Progress& progress);

Manifest import_image(const LocalReference& reference, const BlobStore& blobs, const std::filesystem::path& scratch);

Manifest build_base_image(const BlobStore& blobs, const std::filesystem::path& scratch, const Progress& progress);
// Changes whenever build_base_image would build something else.
std::string base_image_recipe();

}  // namespace tercet::sandbox
