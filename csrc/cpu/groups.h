// What GroupNorm's forward and backward share: its units, and each sample's coefficients.
#pragma once

#include "channel_elements.h"

namespace normops::cpu {

// Channels-last, a unit is a sample. Channels-first, it is one group, or several small ones.
template <class T>
Cut group_cut(const GroupArguments& a) {
  if (a.channels_last || a.plane == 1) return {{a.batch, a.plane, a.channels, 1, sizeof(T)}, a.channels, true};
  const int64_t size = a.channels / a.groups;
  const int64_t groups = std::clamp<int64_t>(kBlockElements / 2 / (size * a.plane), 1, kBlockChannels);
  return {{a.batch, 1, a.channels, a.plane, sizeof(T)}, groups * size, false};
}

// The weight, bias, scale and shift of a unit's channels.
template <class A>
struct Affine {
  Span<AnyLike<A>> weight, bias, scale, shift;

  Affine(const GroupArguments& a, const Unit& unit)
      : weight(a.weight, unit.first_channel),
        bias(a.bias, unit.first_channel),
        scale(a.scale, unit.sample * a.scale.row + unit.first_channel),
        shift(a.shift, unit.sample * a.shift.row + unit.first_channel) {}

  template <class Lanes>
  Vec<A> weight_at(int64_t i, Lanes lanes) const {
    return weight ? weight.load(i, lanes) : Vec<A>(1);
  }
  template <class Lanes>
  Vec<A> bias_at(int64_t i, Lanes lanes) const {
    return bias ? bias.load(i, lanes) : Vec<A>(0);
  }
  template <class Lanes>
  Vec<A> modulation_at(int64_t i, Lanes lanes) const {
    return scale ? scale.load(i, lanes) + Vec<A>(1) : Vec<A>(1);
  }
};

// Where a unit's groups lie in a [batch, groups] array.
struct Groups {
  int64_t size, first, count;  // `size` channels are in each

  Groups(const GroupArguments& a, const Unit& unit)
      : size(a.channels / a.groups),
        first(unit.sample * a.groups + unit.first_channel / size),
        count(unit.channels / size) {}

  // Gives each channel the value of its group. It may write up to a vector past the end.
  template <class A>
  void spread(const A* of_groups, A* of_channels) const {
    if (size == 1) std::copy_n(of_groups, count, of_channels);
    else repeat_each(of_groups, count, size, of_channels);
  }
};

// Folds the groups' statistics, the weight, bias, scale and shift into the forward's coefficients. `channel_rstd` gets
// the rstd of each channel's group.
template <class A>
NORMOPS_FLAT void fold_coefficients(const GroupArguments& a, const Unit& unit, const A* mean, const A* rstd,
                                    Table<A> table, A* channel_rstd) {
  const Groups groups(a, unit);
  const Affine<A> affine(a, unit);
  groups.spread(mean, table[kMean]), groups.spread(rstd, channel_rstd);
  each_vector<A>(unit.channels, [&](int64_t i, auto lanes) {
    const Vec<A> modulation = affine.modulation_at(i, lanes), offset = affine.bias_at(i, lanes) * modulation;
    (load(channel_rstd + i, lanes) * (affine.weight_at(i, lanes) * modulation)).store(table[kGain] + i);
    (affine.shift ? offset + affine.shift.load(i, lanes) : offset).store(table[kOffset] + i);
  });
}

// use(i, lanes, sums) for each vector of channels, with the sums over the batch of two rows for each sample.
template <class A, class Use>
void sum_over_batch(const GroupArguments& a, Table<A> samples, Use use) {
  constexpr int64_t kStrip = 64;
  parallel(ceil_div(a.channels, kStrip), a.batch * kStrip, [&](int64_t begin, int64_t end) {
    each_vector<A>(std::min(a.channels, end * kStrip) - begin * kStrip, [&](int64_t i, auto lanes) {
      i += begin * kStrip;
      auto sum = [&](int row) { return sum_partials(samples[row] + i, a.batch, 2 * samples.stride, lanes); };
      use(i, lanes, Sums<A>{sum(0), sum(1)});
    });
  });
}

}  // namespace normops::cpu
