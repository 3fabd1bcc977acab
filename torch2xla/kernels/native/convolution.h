// Convolution with channels last, as a product whose one operand is the image's Patches.
#pragma once

#include "patches.h"
#include "product.h"

// The weight has a row for each output channel, with either its taps or its channels together.
inline void convolution(Call& call) {
  Patches patches(call);
  Matrix weight(call);
  bool has_taps_together = call.number();
  Ending ending(call);
  patches.join_taps();
  Product product{{&patches, false}, false, 1, {{&weight, false}}, {&ending}};
  product.batch = patches.groups, product.batch_columns = weight.rows;
  product.packs_left = suits_packing_left(patches.rows, weight.rows, weight.columns);
  if (Index taps = patches.taps(), channels = patches.per_group; has_taps_together)
    product.order = product.packs_left ? Order{taps, channels} : Order{channels, taps};
  multiply(product, call.pool);
}

// The weight's gradient, with its channels together.
inline void convolution_gradient(Call& call) {
  Patches patches(call);
  Matrix gradient(call);
  Ending ending(call);
  patches.join_taps();
  Product product{{&gradient, true}, false, 1, {{&patches, true}}, {&ending}};
  product.batch = patches.groups, product.batch_rows = gradient.columns;
  multiply(product, call.pool);
}
