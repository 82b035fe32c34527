#pragma once

#include <condition_variable>
#include <functional>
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

  Image fetch(const std::string& reference, const Progress& progress, const RegistryLogin& login = {}) const;
  std::shared_ptr<Layer> image_layer(const Image& image, const Progress& progress);  // its files, as EROFS
  // The image under an empty writable disk of the source's size. Notes the image in `source`.
  Snapshot unpack(const Image& image, SourceRecord& source, const Progress& progress);

  // The sole right to build one name. `check` throws to end the wait for it.
  class Turn {
   public:
    Turn(Templates& templates, std::string name, const std::function<void()>& check = [] {});
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    Templates& templates_;
    std::string name_;
  };

 private:
  bool is_current(const SourceRecord& source) const;
  SourceRecord boot_and_store(SourceRecord source, const Image& image, const Progress& progress);
  SourceRecord boot_again(SourceRecord built);

  Services& services_;
  ImageStore images_;
  std::mutex mutex_;
  std::condition_variable turn_ended_;
  std::set<std::string> building_;
};

std::string new_id(char prefix);
std::string derived_id(char prefix, const std::string& seed);  // always the same for one seed
bool is_id(const std::string& name);

}  // namespace tercet::sandbox
