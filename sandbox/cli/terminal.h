#pragma once

#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

namespace tercet::sandbox {

// While it lives, every key reaches the program, Ctrl-C too. Does nothing if the input is not a terminal.
class RawTerminal {
 public:
  RawTerminal() : changed_(tcgetattr(STDIN_FILENO, &before_) == 0) {
    termios raw = before_;
    cfmakeraw(&raw);
    if (changed_) tcsetattr(STDIN_FILENO, TCSADRAIN, &raw);
  }
  RawTerminal(const RawTerminal&) = delete;
  RawTerminal& operator=(const RawTerminal&) = delete;
  ~RawTerminal() {
    if (changed_) tcsetattr(STDIN_FILENO, TCSADRAIN, &before_);
  }

 private:
  termios before_{};
  bool changed_;
};

inline winsize terminal_size() {
  winsize size{};
  if (ioctl(STDIN_FILENO, TIOCGWINSZ, &size) < 0 || size.ws_col == 0) return {.ws_row = 24, .ws_col = 80};
  return size;
}

}  // namespace tercet::sandbox
