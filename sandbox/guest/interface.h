#pragma once

#include <cstdint>

#include "common/fd.h"

namespace tercet::sandbox::agent {

// The guest's network: loopback, and eth0 if there is one.
class Interface {
 public:
  Interface();

  std::uint32_t address() const { return address_; }
  void set_address(std::uint32_t address);

 private:
  void change_address(std::uint16_t command, std::uint32_t address);
  void add_route(std::uint32_t network, std::uint8_t prefix, std::uint32_t gateway);
  template <class Message>
  void request(std::uint16_t command, Message message, const char* step);

  Fd netlink_;
  std::uint32_t index_ = 0;
  std::uint32_t address_ = 0;
};

}  // namespace tercet::sandbox::agent
