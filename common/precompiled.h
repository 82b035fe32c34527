// The large headers that nearly every part of the two programs reads. Unity builds compile them once.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <charconv>
#include <chrono>
#include <condition_variable>
#include <deque>
#include <filesystem>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <random>
#include <set>
#include <span>
#include <sstream>
#include <stop_token>
#include <string>
#include <thread>
#include <variant>
#include <vector>

// Never called. It has the JSON templates instantiated here, and not again in each part.
inline std::string tercet_instantiate_json(const std::string& text) {
  auto value = nlohmann::json::parse(text);
  value["list"] = {1, "two"};
  return value.dump();
}
