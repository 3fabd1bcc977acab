// The gradients of attention. It computes the weights again, from the saved log-sum-exp.
#pragma once

#include "attention.h"

// A job is one key head of one batch item, since all of its queries add to the same gradients.
// The results are laid out as the forward kernel's is.
class AttentionBackward : Attention {
 public:
  explicit AttentionBackward(Call& call)
      : Attention(call),
        gradient_(call),
        output_(call),
        logs_((const float*)call.input()),
        to_query_(call),
        to_key_(call),
        to_value_(call) {
    parallel(call.pool, call.pool.threads_for(work()), batch.count * key_heads,
             [&](Jobs& jobs) { by_head(jobs); });
  }

 private:
  struct Memory {
    // With a row for each key.
    float *keys, *values, *key_sums, *value_sums, *weights, *slopes;
    // With a row for each feature.
    float *packed, *packed_gradient, *query_sums;
    // With a row for each query.
    float *rows, *gradient_rows;
  };

  void by_head(Jobs& jobs) const {
    Memory m;
    const Index whole = keys * pitch, block = kKeyBlock * kPanel, panel = pitch * kPanel;
    Scratch::divide({{&m.keys, whole},
                     {&m.values, whole},
                     {&m.key_sums, whole},
                     {&m.value_sums, whole},
                     {&m.weights, block},
                     {&m.slopes, block},
                     {&m.packed, panel},
                     {&m.packed_gradient, panel},
                     {&m.query_sums, panel},
                     {&m.rows, panel},
                     {&m.gradient_rows, panel}});
    for (; jobs.current >= 0; jobs.next()) {
      Index item = batch.place(jobs.current / key_heads), key_head = jobs.current % key_heads;
      bool is_finite = gather(item, key_head, m.keys, m.values);
      memset(m.key_sums, 0, 4 * whole), memset(m.value_sums, 0, 4 * whole);
      for (Index head = key_head * group(); head < (key_head + 1) * group(); head++)
        for (Index first = 0; first < queries; first += kPanel)
          add_panel({item, head, first, least(kPanel, queries - first)}, is_finite, m);
      to_key_.finish({m.key_sums, pitch, item * stored_keys, keys, key_head * width, width});
      to_value_.finish({m.value_sums, pitch, item * stored_keys, keys, key_head * width, width});
    }
  }

  void add_panel(const Panel& panel, bool is_finite, const Memory& m) const {
    const Index lanes = panel.lanes();
    const Region own = {0, panel.first, panel.count, 0, width};
    copy_rows(query.at(panel.batch, panel.head, queries, width), own, m.rows, pitch);
    copy_rows(gradient_.at(panel.batch, panel.head, queries, width), own, m.gradient_rows, pitch);
    pack(gradient_, panel, 1, m.packed_gradient);
    pack(output_, panel, 1, m.packed);
    // For each query: the gradient's product with the output, and the log-sum-exp.
    Floats along[kWidest] = {}, logs[kWidest] = {};
    const float* saved = logs_ + (panel.batch * heads + panel.head) * stored_queries + panel.first;
    for (Index i = 0; i < lanes; i += kLanes) {
      logs[i / kLanes] = load(saved + i, panel.count - i);
      for (Index at = i; at < width * lanes; at += lanes)
        along[i / kLanes] += load(m.packed + at) * load(m.packed_gradient + at);
    }
    pack(query, panel, scale, m.packed);
    memset(m.query_sums, 0, 4 * width * lanes);
    for (Index first = 0, end = keys_seen(panel, is_finite); first < end; first += kKeyBlock) {
      const Index count = least(kKeyBlock, end - first), start = first * pitch;
      score(panel, m.packed, m.keys, first, count, m.weights);
      across_features(m.values + start, count, m.packed_gradient, lanes, m.slopes, false);
      for (Index v = 0; v < lanes / kLanes; v++) {
        for (Index at = v * kLanes; at < count * lanes; at += lanes) {
          // Rounding may leave a huge score above its log-sum-exp.
          Floats weight = exponential(-larger(Floats{}, logs[v] - load(m.weights + at)));
          save(m.weights + at, weight);
          save(m.slopes + at, weight * (load(m.slopes + at) - along[v]) * scale);
        }
      }
      across_keys(m.keys + start, count, m.slopes, lanes, m.query_sums);
      across_queries(panel, m.weights, count, m.gradient_rows, m.value_sums + start);
      across_queries(panel, m.slopes, count, m.rows, m.key_sums + start);
    }
    Index row = panel.batch * stored_queries + panel.first;
    to_query_.finish_transposed({m.query_sums, lanes, row, panel.count, panel.head * width, width});
  }

  // out[key][feature] gains the panel's rows, each weighted by weights[key][query].
  void across_queries(const Panel& panel, const float* weights, Index count, const float* rows,
                      float* out) const {
    multiply_lines(weights, panel.lanes(),
                   {0, count, 1, panel.count, 1, rows, pitch / kLanes, pitch, out, pitch, true});
  }

  const Heads gradient_, output_;
  const float* const logs_;
  const Ending to_query_, to_key_, to_value_;
};

inline void attention_backward(Call& call) { AttentionBackward{call}; }
