#pragma once

#include <condition_variable>
#include <mutex>
#include <optional>
#include <set>
#include <string>

#include "image/image_store.h"
#include "manager/services.h"

namespace tercet::sandbox {

// Turns images into snapshots of booted guests, and finds what a new sandbox starts from. Thread-safe.
class Templates {
 public:
  explicit Templates(Services& services);

  // A template or snapshot by id or name; failing that, an image, which is built once however many ask at a time.
  SourceRecord resolve(const std::string& name);
  SourceRecord build(const std::string& name, const std::string& image, std::optional<Shape> shape,
                     const Progress& progress);
  SourceRecord repair(const SourceRecord& damaged);

 private:
  class Turn;

  Image fetch(const std::string& reference, const Progress& progress) const;
  bool is_current(const SourceRecord& source) const;
  std::shared_ptr<Layer> image_layer(const Image& image, const Progress& progress);
  SourceRecord boot_and_store(SourceRecord source, const Image& image, const Progress& progress);

  Services& services_;
  ImageStore images_;
  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::set<std::string> building_;
};

std::string new_id(char prefix);

}  // namespace tercet::sandbox
