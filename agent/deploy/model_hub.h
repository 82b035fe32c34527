#pragma once

#include <filesystem>
#include <string>

#include "common/tool.h"
#include "link/http_client.h"

namespace tercet::agent {

// Hugging Face, or the mirror that HF_ENDPOINT names. HF_TOKEN, if set, is sent to it alone.
class ModelHub {
 public:
  explicit ModelHub(Progress progress);

  // Does nothing if `target` exists, which it does only once whole. An interrupted download goes on where it stopped.
  void download(const std::string& repository, const std::string& file, const std::filesystem::path& target);

  bool has(const std::string& repository, const std::string& file);

 private:
  struct Expected {
    std::string sha256;  // empty if the hub gives none
    std::uint64_t size = 0;
  };

  HttpCall call_for(const std::string& repository, const char* form, const std::string& file) const;
  void receive(HttpCall call, const Expected& expected, const std::filesystem::path& draft);

  Progress progress_;
  std::string endpoint_;
  HttpClient http_;
};

}  // namespace tercet::agent
