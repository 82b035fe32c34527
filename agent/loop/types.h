#pragma once

// Parts that do not link the loop reach the public types by this name.
#include "../include/tercet/agent/types.h"  // IWYU pragma: export
