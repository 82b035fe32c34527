#pragma once

#include "common/http.h"
#include "memory/store.h"

namespace tercet::agent {

// POST /outbox: stores a delivery durably before it gives the receipt, and passes over what it already has.
void receive_delivery(Store& store, HttpExchange& exchange);
// GET /inbox?after=NUMBER&limit=COUNT: what has been received, in the order of arrival.
void list_inbox(const Store& store, HttpExchange& exchange);

}  // namespace tercet::agent
