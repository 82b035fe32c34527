#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

#include "common/error.h"

namespace tercet {

inline void expect_fault(Fault fault, const std::string& words, const std::function<void()>& action) {
  try {
    action();
    ADD_FAILURE() << "no error, where one was to say: " << words;
  } catch (const Error& error) {
    EXPECT_EQ(error.fault(), fault) << error.what();
    EXPECT_NE(std::string(error.what()).find(words), std::string::npos) << error.what();
  }
}

}  // namespace tercet
