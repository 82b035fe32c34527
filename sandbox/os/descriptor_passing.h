#pragma once

#include <sys/socket.h>

#include <array>
#include <cstring>

// Packets of one byte and at most one descriptor, on a Unix socket. Programs without the C++ runtime use these too.
namespace tercet::sandbox {

struct Parcel {
  unsigned char label = 0;
  int descriptor = -1;
};

inline bool send_parcel(int socket, Parcel parcel) {
  iovec body{&parcel.label, 1};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  if (parcel.descriptor >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    *rights = {.cmsg_len = CMSG_LEN(sizeof(int)), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
    std::memcpy(CMSG_DATA(rights), &parcel.descriptor, sizeof(int));
  }
  return sendmsg(socket, &message, MSG_NOSIGNAL | MSG_DONTWAIT) == 1;
}

// For a socket that is readable. False once the sender has hung up. The caller owns the descriptor.
inline bool receive_parcel(int socket, Parcel& parcel) {
  parcel = {};
  iovec body{&parcel.label, 1};
  alignas(cmsghdr) std::array<char, CMSG_LEN(sizeof(int))> control{};
  msghdr message{.msg_iov = &body, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
  if (recvmsg(socket, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT) != 1) return false;
  if (const cmsghdr* rights = CMSG_FIRSTHDR(&message)) std::memcpy(&parcel.descriptor, CMSG_DATA(rights), sizeof(int));
  return true;
}

}  // namespace tercet::sandbox
