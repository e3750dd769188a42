// A CPU reads each cache line before it writes to it, and evicts another. Stores that bypass the caches do neither,
// which suits an output that the caches could not keep anyway. They must fill whole lines.
#pragma once

#include "schedule/item.h"

namespace millpond {

bool is_worth_streaming(const Layout& layout, const Machine& machine);

/// Streams the large outputs that this item of the last phase writes in whole lines. False if there are none.
bool stream_from_item(Layout& layout, Item& item, const Machine& machine);

/// Has the items of a tile copy the mirrors of the tile before, a few lines at a time. A burst would stall the core.
void spread_copies(const Layout& layout, std::vector<Item>& items, const Shapes& shapes);

}  // namespace millpond
