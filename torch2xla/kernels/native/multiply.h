// Cuts a product of two Sources into blocks, and shares them among threads.
//
// One operand is packed into panels, and the other gives the lines. With a weight as the lines, it
// is read once, as it is stored. A job is a strip of lines by a group of panels.
#pragma once

#include "ending.h"
#include "narrow_blocks.h"

struct Operand {
  const Source* source;
  // Whether the sum runs down the source's columns, and not along its rows.
  bool is_transposed;

  Index size() const { return is_transposed ? source->columns : source->rows; }
  Index depth() const { return is_transposed ? source->rows : source->columns; }
};

// In the order of Arithmetic in products.py.
enum class Arithmetic { kFloats, kBytes, kByteSquares, kBfloat16Squares };

constexpr Index kMostParts = 3;

// The products of `left` with each of the `right` operands. Those beyond one must be the lines.
struct Product {
  Operand left;
  bool packs_left;
  Index count = 1;
  Operand right[kMostParts] = {};
  const Ending* endings[kMostParts] = {};
  Arithmetic arithmetic = Arithmetic::kFloats;
  // Of the packed operand.
  Order order = {};
  // Each product of a batch ends that much further down, or to the right.
  Index batch = 1, batch_rows = 0, batch_columns = 0;
};

class Multiplier {
 public:
  APART Multiplier(const Product& product, const Pool& pool)
      : product_(product),
        packed_(product.packs_left ? product.left : product.right[0]),
        lines_(product.packs_left ? product.right : &product.left),
        depth_(packed_.depth()),
        has_squares_(product.arithmetic >= Arithmetic::kByteSquares),
        // A long sum is packed a chunk at a time, and so again for each strip.
        keeps_panels_(depth_ <= kLongestKept || product.order.outer > 1),
        strip_(!keeps_panels_ ? 240
               : has_squares_ ? 32
                              : 48) {
    Index lines = 0, panels = parts(packed_.size(), kPanel);
    for (Index i = 0; i < product.count; i++) lines += lines_[i].size();
    if (!panels || !lines) return;
    Index threads = pool.threads_for(1. * product.batch * lines * panels * kPanel * depth_);
    Index wanted = threads > 1 ? parts(kJobsPerThread * threads, product.batch) : 1;
    if (!keeps_panels_) strip_ = round_up(parts(lines, parts(lines, strip_)), 48);
    if (!keeps_panels_ && panels < threads)
      strip_ = least(strip_, round_up(parts(lines, threads), 16));
    for (Index i = 0; i < product.count; i++) strips_ += parts(lines_[i].size(), strip_);
    Index fitting = keeps_panels_ ? kCachedFloats / (depth_ * kPanel) : 256 / kPanel;
    groups_ =
        most(parts(panels, most(1, least(fitting, kMostLanes / kPanel))), parts(wanted, strips_));
    // Where the packed operand is the larger, each thread should pack only its own part.
    if (packed_.size() > lines && product.batch == 1) groups_ = round_up(groups_, threads);
    groups_ = least(groups_, panels);
    parallel(pool, threads, product.batch * groups_ * strips_, [&](Jobs& jobs) { work(jobs); });
  }

 private:
  static constexpr Index kLongestKept = 5120, kChunk = 1024, kMostLanes = 2048, kJobsPerThread = 4;
  static constexpr Index kMostPieces = 32;

  struct Job {
    Index batch, part, line, lines, lane, lanes;
  };

  struct Memory {
    float *panels, *sums, *spare;
  };

  Job job_at(Index number) const {
    Index strip = number % strips_, group = number / strips_ % groups_, part = 0;
    for (Index own; strip >= (own = parts(lines_[part].size(), strip_)); part++) strip -= own;
    Index panels = parts(packed_.size(), kPanel), lane = panels * group / groups_ * kPanel;
    Index end = least(panels * (group + 1) / groups_ * kPanel, packed_.size());
    Index lines = least(strip_, lines_[part].size() - strip * strip_);
    return {number / strips_ / groups_, part, strip * strip_, lines, lane, end - lane};
  }

  void work(Jobs& jobs) const {
    Index lanes = parts(parts(packed_.size(), kPanel), groups_) * kPanel, held = -1;
    Memory memory;
    Scratch::divide({{&memory.panels, lanes * kept_depth()},
                     {&memory.sums, lanes * strip_},
                     {&memory.spare, strip_ * (kChunk + kMostPieces * kLanes)}});
    MatrixUnits units(has_squares_);
    for (; jobs.current >= 0; jobs.next()) {
      Job job = job_at(jobs.current);
      if (keeps_panels_ && held != jobs.current / strips_) pack(job, 0, depth_, memory.panels);
      held = jobs.current / strips_;
      Upcoming upcoming = upcoming_after(jobs.current, job);
      for (Index k = 0; k < depth_;) k += add_chunk(job, k, memory, upcoming);
    }
  }

  Index kept_depth() const { return keeps_panels_ ? depth_ : kChunk; }
  static Index width_at(const Job& job, Index lane) {
    return round_up(least(kPanel, job.lanes - lane), kLanes);
  }

  void pack(const Job& job, Index k, Index count, float* panels) const {
    // All panels take from a few rows at a time, so that memory is read in order.
    Index step = packed_.is_transposed ? kLanes : count;
    for (Index done = 0; done < count; done += step) {
      for (Index lane = 0; lane < job.lanes; lane += kPanel) {
        Index lanes = least(kPanel, job.lanes - lane), width = width_at(job, lane);
        Index first = job.lane + lane, rows = least(step, count - done);
        float* to = panels + lane * kept_depth() + done * width;
        if (packed_.is_transposed) {
          copy_rows(*packed_.source, {job.batch, k + done, rows, first, lanes}, to, width);
        } else {
          copy_columns(*packed_.source, {job.batch, first, lanes, k, count}, to, width,
                       product_.order);
        }
      }
    }
  }

  // The next job's lines, spread over the steps of this one.
  Upcoming upcoming_after(Index number, const Job& job) const {
    std::pair<const char*, Index> range = {nullptr, 0};
    if (number + 1 < product_.batch * groups_ * strips_) {
      Job next = job_at(number + 1);
      const Operand& lines = lines_[next.part];
      if (!lines.is_transposed) range = lines.source->range(next.batch, next.line, next.lines);
    }
    if (!range.first) return {this};
    Index tiles = 0;
    for (Index lane = 0; lane < job.lanes; lane += kPanel) {
      Index vectors = width_at(job, lane) / kLanes;
      tiles += has_squares_ ? parts(vectors, 2) : parts(job.lines, lines_per_tile(vectors));
    }
    Index step = parts(range.second, tiles * depth_);
    Index apart = has_squares_ || job.lanes <= kLanes ? range.second / kStreams : 0;
    return {range.first, 0, has_squares_ ? step : least(step, kCacheLine), apart};
  }

  // Adds the terms from `k` on, and says how many it took. After the last, it ends the job.
  Index add_chunk(const Job& job, Index k, const Memory& memory, Upcoming& upcoming) const {
    const Operand& lines = lines_[job.part];
    const Source& source = *lines.source;
    const Ending& ending = *product_.endings[job.part];
    const float* starts[240 * kMostPieces];
    Block block;
    block.starts = starts, block.lines = job.lines, block.pieces = block.step = 1, block.adds = k;
    if (lines.is_transposed) {
      block.length = least(kChunk / 4, depth_ - k), block.step = strip_;
      copy_rows(source, {job.batch, k, block.length, job.line, job.lines}, memory.spare, strip_);
      for (Index i = 0; i < job.lines; i++) starts[i] = memory.spare + i;
    } else {
      block.length = source.run_from(k, depth_, kChunk);
      if (block.length == source.piece)
        block.pieces = least(kMostPieces, least(kChunk, depth_ - k) / source.piece);
      for (Index piece = 0; piece < block.pieces; piece++) {
        for (Index i = 0; i < job.lines; i += kMostRows) {
          Index at = piece * job.lines + i;
          source.locate(job.batch, job.line + i, least(kMostRows, job.lines - i),
                        k + piece * block.length, block.length, starts + at,
                        memory.spare + at * round_up(block.length, kLanes));
        }
      }
    }
    Index count = block.pieces * block.length;
    if (!keeps_panels_) pack(job, k, count, memory.panels);
    for (Index lane = 0; lane < job.lanes; lane += kPanel) {
      Index width = block.panel_pitch = block.sums_pitch = width_at(job, lane);
      block.panel = memory.panels + lane * kept_depth() + (keeps_panels_ ? k * width : 0);
      block.vectors = width / kLanes,
      block.sums = memory.sums + (count < depth_ ? lane * strip_ : 0);
      const Tile tile = tile_at(job, lane, block.sums);
      const bool is_last = k + count == depth_;
      const char* addresses[2 * kMostRows];
      upcoming.row_count = 0;
      if (is_last) ending.announce(tile, addresses, upcoming);
      kBlocks[int(product_.arithmetic)](block, upcoming);
      if (is_last) product_.packs_left ? ending.finish_transposed(tile) : ending.finish(tile);
    }
    return count;
  }

  Tile tile_at(const Job& job, Index lane, float* sums) const {
    Index top = job.batch * product_.batch_rows, left = job.batch * product_.batch_columns;
    Index lanes = least(kPanel, job.lanes - lane), width = width_at(job, lane);
    lane += job.lane;
    if (product_.packs_left) return {sums, width, top + lane, lanes, left + job.line, job.lines};
    return {sums, width, top + job.line, job.lines, left + lane, lanes};
  }

  static constexpr void (*kBlocks[])(const Block&, Upcoming&) = {
      multiply_floats, multiply_bytes, multiply_squares<true>, multiply_squares<false>};
  // The panels of a job should fill about half of a core's own cache.
  static constexpr Index kCachedFloats = (kLanes == 16 ? 512 : 256) * 1024 / 4;

  const Product& product_;
  const Operand &packed_, *lines_;
  const Index depth_;
  const bool has_squares_, keeps_panels_;
  Index strip_, strips_ = 0, groups_ = 1;
};

inline void multiply(const Product& product, const Pool& pool) { Multiplier(product, pool); }
