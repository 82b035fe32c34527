#pragma once

#include "protocol/messages.h"

namespace tercet::sandbox::agent {

wire::Usage measure_usage();

}  // namespace tercet::sandbox::agent
