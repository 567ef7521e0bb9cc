// BatchNorm with its residual and activation: reduce, merge, apply. The tensor is dense [outer, channels, inner].
// Threads along y walk the positions (outer and inner, flattened). Channels-last, a pack is N channels, and threads
// along x take neighbouring packs. Channels-first (`planar`), a pack is N positions, and a block takes one channel.
#include "common.cuh"

namespace normops::cuda {
namespace {

template <class A>
NORMOPS_DEVICE A activate(A z, const ChannelArguments& a) {
  switch (a.activation) {
    case Activation::Relu: return z < 0 ? 0 : z;
    case Activation::Relu6: return z < 0 ? 0 : z > 6 ? 6 : z;
    case Activation::LeakyRelu: return z > 0 ? z : z * A(a.negative_slope);
    case Activation::Hardswish: return z * (z < -3 ? 0 : z > 3 ? 1 : (z + 3) * A(1.0 / 6));
    case Activation::Silu: return z / (1 + exp(-z));
    case Activation::Gelu: return z * A(0.5) * (1 + erf(z * A(0.7071067811865476)));
    default: return z;
  }
}

template <class A>
NORMOPS_DEVICE A through_activation(A grad, A z, const ChannelArguments& a) {
  switch (a.activation) {
    case Activation::Relu: return z <= 0 ? 0 : grad;
    case Activation::Relu6: return z <= 0 || z >= 6 ? 0 : grad;
    case Activation::LeakyRelu: return z > 0 ? grad : grad * A(a.negative_slope);
    case Activation::Hardswish: return z <= -3 ? 0 : z >= 3 ? grad : grad * (z * A(1.0 / 3) + A(0.5));
    case Activation::Silu: {
      const A sigmoid = 1 / (1 + exp(-z));
      return grad * sigmoid * (1 + z * (1 - sigmoid));
    }
    case Activation::Gelu:
      return grad * (A(0.5) * (1 + erf(z * A(0.7071067811865476))) + z * exp(A(-0.5) * z * z) * A(0.3989422804014327));
    default: return grad;
  }
}

// A thread's channels, and its walk over their positions. `programs` blocks share each slice of channels.
template <int N, bool planar>
struct Walk {
  static constexpr int kChannels = planar ? 1 : N;
  const ChannelArguments& a;
  int64_t program, channel;
  bool live;

  NORMOPS_DEVICE explicit Walk(const ChannelArguments& a) : a(a), program(blockIdx.x / unsigned(a.slices)) {
    channel = (int64_t(blockIdx.x % unsigned(a.slices)) * blockDim.x + threadIdx.x) * kChannels;
    live = channel < a.channels;
  }

  // Which of the thread's channels lane i of a pack belongs to.
  static NORMOPS_DEVICE int of(int i) { return planar ? 0 : i; }

  // use(at, read(at)) for each pack. Several reads are issued before the first use, to keep the memory busy.
  template <int batch, class Read, class Use>
  NORMOPS_DEVICE void each(Read read, Use use) const {
    const int64_t unit = planar ? N : 1, start = (program * blockDim.y + threadIdx.y) * unit;
    const int64_t stride = a.programs * blockDim.y * unit, inner = planar ? a.inner : 1;
    const int64_t outer_stride = stride / inner, inner_stride = stride % inner;
    int64_t outer = live ? start / inner : a.outer, place = start % inner;
    while (outer < a.outer) {
      int64_t at[batch];
      decltype(read(0)) values[batch];
      NORMOPS_UNROLL for (int k = 0; k < batch; ++k) {
        at[k] = outer < a.outer ? (outer * a.channels + channel) * inner + place : -1;
        if (at[k] >= 0) values[k] = read(at[k]);
        outer += outer_stride, place += inner_stride;
        if (planar && place >= inner) place -= inner, ++outer;
      }
      NORMOPS_UNROLL for (int k = 0; k < batch; ++k) {
        if (at[k] >= 0) use(at[k], values[k]);
      }
    }
  }

  // Row `row` of this block's partial, in [programs, rows, channels].
  template <class A>
  NORMOPS_DEVICE void keep(int rows, int row, const Pack<A, kChannels>& values) const {
    if (live && threadIdx.y == 0)
      store<A, kChannels>(a.partials, (program * rows + row) * a.channels + channel, values);
  }
};

// Pools the moments of the threads along y, about a corrected mean, so that constant data gives exactly zero.
template <class A, int K>
NORMOPS_DEVICE void pool(A& count, Pack<A, K>& mean, Pack<A, K>& squares) {
  const A own = count;
  count = sum_along_y(own);
  Pack<A, K> pooled = {};
  for (int pass = 0; pass < 2; ++pass) {
    Pack<A, K> sum;
    NORMOPS_UNROLL for (int i = 0; i < K; ++i) sum[i] = own * (mean[i] - pooled[i]);
    sum_along_y(sum);
    NORMOPS_UNROLL for (int i = 0; i < K; ++i) pooled[i] += sum[i] / (count < 1 ? 1 : count);
  }
  NORMOPS_UNROLL for (int i = 0; i < K; ++i) squares[i] += own * (mean[i] - pooled[i]) * (mean[i] - pooled[i]);
  sum_along_y(squares);
  mean = pooled;
}

// Chan's formula: a group of values, which is `part` of the new count, joins the `count` so far.
template <class A>
NORMOPS_DEVICE void join(A count, A& mean, A& squares, A part, A other_mean, A other_squares) {
  const A delta = other_mean - mean;
  mean += delta * part, squares += other_squares + delta * part * count * delta;
}

template <class T, int N, bool planar>
__global__ void __launch_bounds__(kMostThreads) moments(const ChannelArguments a) {
  using A = Compute<T>;
  const Walk<N, planar> walk(a);
  constexpr int K = Walk<N, planar>::kChannels, each = N / K;
  A count = 0;
  Pack<A, K> mean = {}, squares = {};
  walk.template each<4>([&](int64_t at) { return load<T, N>(a.input, at); },
                        [&](int64_t, const Pack<A, N>& x) {
                          const A part = each / (count + each);
                          NORMOPS_UNROLL for (int k = 0; k < K; ++k) {
                            Pack<A, each> tree;  // summed in pairs, which is exact for a constant
                            NORMOPS_UNROLL for (int i = 0; i < each; ++i) tree[i] = x[k + i];
                            NORMOPS_UNROLL for (int half = each / 2; half; half /= 2) {
                              NORMOPS_UNROLL for (int i = 0; i < half; ++i) tree[i] += tree[i + half];
                            }
                            A own_mean = tree[0] / each, own_squares = 0;
                            NORMOPS_UNROLL for (int i = 0; i < each; ++i) own_squares +=
                                (x[k + i] - own_mean) * (x[k + i] - own_mean);
                            join(count, mean[k], squares[k], part, own_mean, own_squares);
                          }
                          count += each;
                        });
  pool(count, mean, squares);
  Pack<A, K> counts;
  NORMOPS_UNROLL for (int k = 0; k < K; ++k) counts[k] = count;
  walk.keep(3, 0, counts), walk.keep(3, 1, mean), walk.keep(3, 2, squares);
}

// Pools each channel's partials, be they blocks' or ranks'. Stores the statistics, and moves the running ones.
template <class A>
__global__ void __launch_bounds__(kMostThreads) merge_moments(const ChannelArguments a) {
  const int64_t channels = a.channels, c = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  A count = 0;
  Pack<A, 1> mean = {}, squares = {};
  for (int64_t program = threadIdx.y; program < a.programs && c < channels; program += blockDim.y) {
    const A* partial = static_cast<const A*>(a.partials.data) + 3 * program * channels + c;
    if (partial[0] > 0)
      join(count, mean[0], squares[0], partial[0] / (count + partial[0]), partial[channels], partial[2 * channels]);
    count += partial[0];
  }
  pool(count, mean, squares);
  if (threadIdx.y || c >= channels) return;
  put(a.own_moments, c, count), put(a.own_moments, channels + c, mean[0]),
      put(a.own_moments, 2 * channels + c, squares[0]);
  const A rstd = 1 / sqrt(squares[0] / (count < 1 ? 1 : count) + A(a.eps));
  put(a.stats, c, mean[0]), put(a.stats, channels + c, rstd), put(a.stats, 2 * channels + c, count);
  if (a.running_mean.data && count > 0) {
    const A step = a.seen.data ? 1 / A(*static_cast<const int64_t*>(a.seen.data) + 1) : A(a.momentum);
    put(a.running_mean, c, (1 - step) * get<A>(a.running_mean, c) + step * mean[0]);
    put(a.running_var, c, (1 - step) * get<A>(a.running_var, c) + step * (squares[0] / (count < 2 ? 1 : count - 1)));
  }
  if (a.batches.data && c == 0) ++*static_cast<int64_t*>(a.batches.data);
}

// z = (input - mean) * gain + bias, for each of a thread's channels.
template <class A, int K>
struct Coefficients {
  Pack<A, K> mean, rstd, gain, bias;

  NORMOPS_DEVICE Coefficients(const ChannelArguments& a, int64_t c, bool running) {
    NORMOPS_UNROLL for (int k = 0; k < K; ++k) {
      mean[k] = get<A>(running ? a.running_mean : a.stats, c + k);
      rstd[k] = running ? 1 / sqrt(get<A>(a.running_var, c + k) + A(a.eps)) : get<A>(a.stats, a.channels + c + k);
      gain[k] = rstd[k] * get<A>(a.weight, c + k, 1), bias[k] = get<A>(a.bias, c + k);
    }
  }
};

template <class T, int N>
struct Inputs {
  Pack<Compute<T>, N> x, residual, grad;
};

template <class T, int N, bool fused, bool backward>
NORMOPS_DEVICE Inputs<T, N> read_inputs(const ChannelArguments& a, int64_t at) {
  Inputs<T, N> in = {};
  in.x = load<T, N>(a.input, at);
  if (backward) in.grad = load<T, N>(a.d_output, at);
  if (fused && backward && a.mask.data) {  // a pack starts at a multiple of N, so its bits lie in one byte
    const unsigned bits = static_cast<const uint8_t*>(a.mask.data)[at >> 3] >> (at & 7);
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) in.grad[i] = bits >> i & 1 ? in.grad[i] : 0;
  }
  if (fused && a.residual.data) in.residual = load<AnyLike<T>, N>(a.residual, at);
  return in;
}

template <class T, int N, bool planar, bool fused>
__global__ void __launch_bounds__(kMostThreads) forward(const ChannelArguments a) {
  using A = Compute<T>;
  const Walk<N, planar> walk(a);
  constexpr int K = Walk<N, planar>::kChannels;
  if (!walk.live) return;
  const Coefficients<A, K> c(a, walk.channel, !a.training);
  if (!a.training && walk.program == 0 && threadIdx.y == 0) {
    NORMOPS_UNROLL for (int k = 0; k < K; ++k) {
      const int64_t at = walk.channel + k;
      put(a.stats, at, c.mean[k]), put(a.stats, a.channels + at, c.rstd[k]), put(a.stats, 2 * a.channels + at, A(0));
    }
  }
  auto read = [&](int64_t at) { return read_inputs<T, N, fused, false>(a, at); };
  walk.template each<fused ? 2 : 4>(read, [&](int64_t at, Inputs<T, N>& in) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) {
      const A z = (in.x[i] - c.mean[walk.of(i)]) * c.gain[walk.of(i)] + c.bias[walk.of(i)];
      in.x[i] = fused ? activate(z + in.residual[i], a) : z;
    }
    store<T, N>(a.output, at, in.x);
  });
}

// One bit for each element of the output, in memory order: whether ReLU lets its gradient through.
template <class T>
__global__ void __launch_bounds__(kMostThreads) relu_mask(const ChannelArguments a) {
  const int64_t byte = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t left = a.outer * a.channels * a.inner - 8 * byte;
  if (left <= 0) return;
  unsigned bits = 0;
  if (left >= 8) {
    const auto y = load<T, 8>(a.output, 8 * byte);
    NORMOPS_UNROLL for (int i = 0; i < 8; ++i) bits |= (y[i] != 0) << i;
  } else {
    for (int i = 0; i < left; ++i) bits |= (load<T, 1>(a.output, 8 * byte + i)[0] != 0) << i;
  }
  static_cast<uint8_t*>(a.mask.data)[byte] = bits;
}

// use(at, in) for each pack, with in.x centred, and in.grad taken back through the activation.
template <class T, int N, bool planar, bool fused, class C, class Use>
NORMOPS_DEVICE void each_gradient(const Walk<N, planar>& walk, const C& c, Use use) {
  auto read = [&](int64_t at) { return read_inputs<T, N, fused, true>(walk.a, at); };
  walk.template each<fused ? 1 : 2>(read, [&](int64_t at, Inputs<T, N>& in) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) {
      in.x[i] -= c.mean[walk.of(i)];
      const auto z = in.x[i] * c.gain[walk.of(i)] + c.bias[walk.of(i)] + in.residual[i];
      if (fused) in.grad[i] = through_activation(in.grad[i], z, walk.a);
    }
    use(at, in);
  });
}

template <class T, int N, bool planar, bool fused>
__global__ void __launch_bounds__(kMostThreads) sums(const ChannelArguments a) {
  using A = Compute<T>;
  const Walk<N, planar> walk(a);
  constexpr int K = Walk<N, planar>::kChannels;
  const Coefficients<A, K> c(a, walk.live ? walk.channel : 0, false);
  Pack<A, K> sum_dy = {}, sum_dy_xhat = {};
  each_gradient<T, N, planar, fused>(walk, c, [&](int64_t, const Inputs<T, N>& in) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) sum_dy[walk.of(i)] += in.grad[i],
        sum_dy_xhat[walk.of(i)] += in.grad[i] * in.x[i];
  });
  sum_along_y(sum_dy), sum_along_y(sum_dy_xhat);
  walk.keep(2, 0, sum_dy), walk.keep(2, 1, sum_dy_xhat);
}

template <class A>
__global__ void __launch_bounds__(kMostThreads) merge_sums(const ChannelArguments a) {
  const int64_t channels = a.channels, c = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  Pack<A, 2> sums = {};
  for (int64_t program = threadIdx.y; program < a.programs && c < channels; program += blockDim.y) {
    const A* partial = static_cast<const A*>(a.partials.data) + 2 * program * channels + c;
    sums[0] += partial[0], sums[1] += partial[channels];
  }
  sum_along_y(sums);
  if (threadIdx.y || c >= channels) return;
  const A sum_dy = sums[0], sum_dy_xhat = sums[1] * get<A>(a.stats, channels + c),
          count = fmax(get<A>(a.stats, 2 * channels + c), A(1));
  put(a.d_bias, c, sum_dy), put(a.d_weight, c, sum_dy_xhat);
  put(a.own_means, c, sum_dy / count), put(a.own_means, channels + c, sum_dy_xhat / count);
}

// d_input = gain * (g - mean(g) - normed * mean(g * normed)), and d_residual = g.
template <class T, int N, bool planar, bool fused>
__global__ void __launch_bounds__(kMostThreads) backward(const ChannelArguments a) {
  using A = Compute<T>;
  const Walk<N, planar> walk(a);
  constexpr int K = Walk<N, planar>::kChannels;
  if (!walk.live) return;
  const Coefficients<A, K> c(a, walk.channel, false);
  Pack<A, K> sum_dy, slope;
  NORMOPS_UNROLL for (int k = 0; k < K; ++k) {
    sum_dy[k] = get<A>(a.means, walk.channel + k),
    slope[k] = c.rstd[k] * get<A>(a.means, a.channels + walk.channel + k);
  }
  each_gradient<T, N, planar, fused>(walk, c, [&](int64_t at, Inputs<T, N>& in) {
    if (fused && a.d_residual.data) store<AnyLike<T>, N>(a.d_residual, at, in.grad);
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) {
      if (a.training) in.grad[i] -= sum_dy[walk.of(i)] + in.x[i] * slope[walk.of(i)];
      in.grad[i] *= c.gain[walk.of(i)];
    }
    if (a.d_input.data) store<T, N>(a.d_input, at, in.grad);
  });
}

// Launches the kernel that choose(type, size, planar, fused) gives, on every slice and program.
template <class Choose>
cudaError_t launch_walk(const ChannelArguments& a, void* stream, Choose choose) {
  const bool fused = a.activation != Activation::None || a.residual.data || a.d_residual.data || a.mask.data;
  return with_type(a.input.dtype, a.packed, [&](auto type, auto n) {
    auto laid_out = [&](auto planar) {
      return fused ? choose(type, n, planar, std::true_type{}) : choose(type, n, planar, std::false_type{});
    };
    return launch(a.inner > 1 ? laid_out(std::true_type{}) : laid_out(std::false_type{}), a.slices * a.programs, a,
                  stream);
  });
}

int64_t merge_blocks(const ChannelArguments& a) { return (a.channels + a.threads_x - 1) / a.threads_x; }

}  // namespace

NORMOPS_CUDA_KERNEL(channel_moments, ChannelArguments) {
  return launch_walk(a, stream,
                     [](auto type, auto n, auto planar, auto) { return &moments<decltype(type), n(), planar()>; });
}

NORMOPS_CUDA_KERNEL(merge_moments, ChannelArguments) {
  return launch(a.input.dtype == DType::Float64 ? merge_moments<double> : merge_moments<float>, merge_blocks(a), a,
                stream);
}

NORMOPS_CUDA_KERNEL(channel_forward, ChannelArguments) {
  return launch_walk(a, stream, [](auto type, auto n, auto planar, auto fused) {
    return &forward<decltype(type), n(), planar(), fused()>;
  });
}

NORMOPS_CUDA_KERNEL(relu_mask, ChannelArguments) {
  return with_type(a.input.dtype, false,
                   [&](auto type, auto) { return launch(relu_mask<decltype(type)>, a.programs, a, stream); });
}

NORMOPS_CUDA_KERNEL(channel_sums, ChannelArguments) {
  return launch_walk(a, stream, [](auto type, auto n, auto planar, auto fused) {
    return &sums<decltype(type), n(), planar(), fused()>;
  });
}

NORMOPS_CUDA_KERNEL(merge_sums, ChannelArguments) {
  return launch(a.input.dtype == DType::Float64 ? merge_sums<double> : merge_sums<float>, merge_blocks(a), a, stream);
}

NORMOPS_CUDA_KERNEL(channel_backward, ChannelArguments) {
  return launch_walk(a, stream, [](auto type, auto n, auto planar, auto fused) {
    return &backward<decltype(type), n(), planar(), fused()>;
  });
}

}  // namespace normops::cuda
