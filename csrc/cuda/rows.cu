// LayerNorm and RMSNorm, with the residual add and the weight options. Threads along x share a row; y indexes rows.
#include "common.cuh"

namespace normops::cuda {
namespace {

// A thread keeps this many packs of a row in registers. The forward reads the rest of a wider row again, from cache.
constexpr int kHeld = 2;

struct Row {
  int64_t index, run, place;
  bool live;

  NORMOPS_DEVICE Row(const RowArguments& a, int64_t index) : index(index), run(0), place(index), live(index < a.rows) {
    if (a.split) run = index / a.split, place = index - run * a.split;
  }
  NORMOPS_DEVICE int64_t at(const Matrix& m, int64_t col) const { return run * m.outer + place * m.row + col; }
};

template <class A, int N>
NORMOPS_DEVICE Pack<A, N> weight_at(const RowArguments& a, int64_t col) {
  Pack<A, N> weight = {};
  if (a.weight.data) weight = load<AnyLike<A>, N>(a.weight, col);
  const A offset = a.weight.data ? A(a.weight_offset) : A(1);
  NORMOPS_UNROLL for (int i = 0; i < N; ++i) weight[i] += offset;
  return weight;
}

// The blocks that a processor must have room for; 0 leaves that to ptxas. For unpacked rows of mixed types on sm_100
// it chooses three, and spills to fit them.
template <class T, int N>
constexpr int kForwardBlocks = std::is_same_v<T, Mixed> && N == 1 ? 2 : 0;

template <class T, int N>
__global__ void __launch_bounds__(kMostThreads, kForwardBlocks<T, N>) forward(const RowArguments a) {
  using A = Compute<T>;
  using Values = Pack<A, N>;
  const Row row(a, int64_t(blockIdx.x) * blockDim.y + threadIdx.y);
  const int64_t first = threadIdx.x * N, step = blockDim.x * N, end = row.live ? a.width : 0;

  // h = input + residual_scale * residual, rounded once.
  auto add = [&](int64_t col) {
    Values h = load<T, N>(a.input, row.at(a.input, col));
    if (a.residual.data) {
      const Values residual = load<T, N>(a.residual, row.at(a.residual, col));
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) h[i] += A(a.residual_scale) * residual[i];
    }
    if (a.sum.data) {
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) h[i] = rounded(h[i], a.sum.dtype);
    }
    return h;
  };
  Values held[kHeld];
  NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
    if (first + k * step < end) held[k] = add(first + k * step);
  }
  auto each_pack = [&](auto body) {
    NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
      if (first + k * step < end) body(first + k * step, held[k]);
    }
    for (int64_t col = first + kHeld * step; col < end; col += step) body(col, add(col));
  };

  // The mean is `rough` plus the mean of the remainder, so that constant data gives exactly zero.
  A rough = 0;
  if (a.center) {
    Pack<A, 1> sum = {};
    each_pack([&](int64_t, const Values& h) {
      A part = 0;
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) part += h[i];
      sum[0] += part;
    });
    sum_along_x(sum);
    rough = sum[0] / A(a.width);
  }
  Pack<A, 2> sums = {};
  each_pack([&](int64_t, const Values& h) {
    A part = 0, squares = 0;
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) part += h[i] - rough, squares += (h[i] - rough) * (h[i] - rough);
    sums[0] += part, sums[1] += squares;
  });
  sum_along_x(sums);
  const A remainder = a.center ? sums[0] / A(a.width) : 0, var = sums[1] / A(a.width) - remainder * remainder;
  const A rstd = 1 / sqrt((var < 0 ? 0 : var) + A(a.eps));
  if (row.live && threadIdx.x == 0) put(a.mean, row.index, rough + remainder), put(a.rstd, row.index, rstd);

  each_pack([&](int64_t col, const Values& h) {
    if (a.sum.data) store<T, N>(a.sum, row.at(a.sum, col), h);
    const Values weight = weight_at<A, N>(a, col), bias = a.bias.data ? load<AnyLike<A>, N>(a.bias, col) : Values{};
    Values y;
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) y[i] = (h[i] - rough - remainder) * rstd;
    if (a.round_to != DType::None) {
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) y[i] = rounded(y[i], a.round_to);
    }
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) y[i] = y[i] * weight[i] + bias[i];
    store<T, N>(a.output, row.at(a.output, col), y);
  });
}

// A pack of the normalised row and of its gradient, and their terms of the row's two projections.
template <class T, int N>
struct Terms {
  using A = Compute<T>;
  Pack<A, N> normed, grad;

  NORMOPS_DEVICE void read(const RowArguments& a, const Row& row, int64_t col) {
    normed = load<T, N>(a.input, row.at(a.input, col)), grad = load<T, N>(a.d_output, row.at(a.d_output, col));
  }
  NORMOPS_DEVICE void project(A mean, A rstd, const Pack<A, N>& weight, Pack<A, 2>& sums) {
    NORMOPS_UNROLL for (int i = 0; i < N; ++i) {
      normed[i] = (normed[i] - mean) * rstd;
      sums[0] += grad[i] * weight[i] * normed[i], sums[1] += grad[i] * weight[i];
    }
  }
};

template <class A>
NORMOPS_DEVICE A statistic(const Vector& values, const Row& row) {
  return row.live && values.data ? static_cast<const A*>(values.data)[row.index] : 0;
}

// The first half of a wide backward: each row's sums of d_normed * normed and of d_normed.
template <class T, int N>
__global__ void __launch_bounds__(kMostThreads) projections(const RowArguments a) {
  using A = Compute<T>;
  const Row row(a, blockIdx.x);
  const A mean = a.center ? statistic<A>(a.mean, row) : 0, rstd = statistic<A>(a.rstd, row);
  Pack<A, 2> sums = {};
  for (int64_t col = threadIdx.x * N; col < a.width; col += blockDim.x * N) {
    Terms<T, N> terms;
    terms.read(a, row, col);
    terms.project(mean, rstd, weight_at<A, N>(a, col), sums);
  }
  sum_along_x(sums);
  if (threadIdx.x == 0) store<A, 2>(a.projections, 2 * row.index, sums);
}

// `programs` blocks stride over the rows of each slice of columns, and keep their sums over rows in registers.
template <class T, int N>
__global__ void __launch_bounds__(kMostThreads) backward(const RowArguments a) {
  using A = Compute<T>;
  using Values = Pack<A, N>;
  const int program = blockIdx.x / int(a.slices), slice = blockIdx.x % int(a.slices), step = blockDim.x * N;
  const int64_t first = int64_t(slice) * kHeld * step + threadIdx.x * N;
  Values weight[kHeld], d_weight[kHeld] = {}, d_bias[kHeld] = {};
  NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
    if (first + k * step < a.width) weight[k] = weight_at<A, N>(a, first + k * step);
  }
  for (int64_t start = int64_t(program) * blockDim.y; start < a.rows; start += a.programs * blockDim.y) {
    const Row row(a, start + threadIdx.y);
    const int64_t end = row.live ? a.width : 0;
    const A mean = a.center ? statistic<A>(a.mean, row) : 0, rstd = statistic<A>(a.rstd, row);
    Terms<T, N> terms[kHeld];
    Pack<A, 2> sums = {};
    NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
      if (first + k * step < end) terms[k].read(a, row, first + k * step);
    }
    NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
      if (first + k * step < end) terms[k].project(mean, rstd, weight[k], sums);
    }
    if (!a.projections.data) sum_along_x(sums);
    else if (row.live) sums = load<A, 2>(a.projections, 2 * row.index);
    const A mean_dy_xhat = sums[0] / A(a.width), mean_dy = a.center ? sums[1] / A(a.width) : 0;
    NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
      const int64_t col = first + k * step;
      if (col >= end) continue;
      auto& [normed, grad] = terms[k];
      Values d_h = a.d_sum.data ? load<T, N>(a.d_sum, row.at(a.d_sum, col)) : Values{};
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) d_h[i] +=
          rstd * (grad[i] * weight[k][i] - mean_dy - normed[i] * mean_dy_xhat);
      if (a.round_to != DType::None) {
        NORMOPS_UNROLL for (int i = 0; i < N; ++i) normed[i] = rounded(normed[i], a.round_to);
      }
      NORMOPS_UNROLL for (int i = 0; i < N; ++i) d_weight[k][i] += grad[i] * normed[i], d_bias[k][i] += grad[i];
      if (a.d_input.data) store<T, N>(a.d_input, row.at(a.d_input, col), d_h);
      if (a.d_residual.data) {
        NORMOPS_UNROLL for (int i = 0; i < N; ++i) d_h[i] *= A(a.residual_scale);
        store<T, N>(a.d_residual, row.at(a.d_residual, col), d_h);
      }
    }
  }
  // The partials are [2, programs, width]. A block that has all the rows stores the totals themselves.
  auto keep = [&](const Vector& total, int which, int64_t col, Values& values) {
    if (!total.data) return;
    sum_along_y(values);
    if (threadIdx.y || col >= a.width) return;
    if (a.partials.data) store<A, N>(a.partials, (which * a.programs + program) * a.width + col, values);
    else store<AnyLike<A>, N>(total, col, values);
  };
  NORMOPS_UNROLL for (int k = 0; k < kHeld; ++k) {
    keep(a.d_weight, 0, first + k * step, d_weight[k]), keep(a.d_bias, 1, first + k * step, d_bias[k]);
  }
}

template <class A>
__global__ void __launch_bounds__(kMostThreads) add_partials(const RowArguments a) {
  const int64_t col = int64_t(blockIdx.x) * blockDim.x + threadIdx.x;
  const A* partials = static_cast<const A*>(a.partials.data) + col;
  Pack<A, 2> sums = {};
  for (int64_t program = threadIdx.y; program < a.programs && col < a.width; program += blockDim.y) {
    if (a.d_weight.data) sums[0] += partials[program * a.width];
    if (a.d_bias.data) sums[1] += partials[(a.programs + program) * a.width];
  }
  sum_along_y(sums);
  if (threadIdx.y == 0 && col < a.width) put(a.d_weight, col, sums[0]), put(a.d_bias, col, sums[1]);
}

template <class Body>
cudaError_t with_row_type(const RowArguments& a, Body body) {
  if (!a.mixed) return with_type(a.input.dtype, a.packed, body);
  return a.packed ? body(Mixed{}, Size<8>{}) : body(Mixed{}, Size<1>{});
}

}  // namespace

NORMOPS_DESCRIBE_ABI

NORMOPS_CUDA_KERNEL(row_forward, RowArguments) {
  const int64_t blocks = (a.rows + a.threads_y - 1) / a.threads_y;
  return with_row_type(a, [&](auto type, auto n) { return launch(forward<decltype(type), n()>, blocks, a, stream); });
}

NORMOPS_CUDA_KERNEL(row_projections, RowArguments) {
  return with_row_type(a,
                       [&](auto type, auto n) { return launch(projections<decltype(type), n()>, a.rows, a, stream); });
}

NORMOPS_CUDA_KERNEL(row_backward, RowArguments) {
  const int64_t blocks = a.programs * a.slices;
  return with_row_type(a, [&](auto type, auto n) { return launch(backward<decltype(type), n()>, blocks, a, stream); });
}

NORMOPS_CUDA_KERNEL(add_partials, RowArguments) {
  const int64_t blocks = (a.width + a.threads_x - 1) / a.threads_x;
  return launch(a.input.dtype == DType::Float64 ? add_partials<double> : add_partials<float>, blocks, a, stream);
}

}  // namespace normops::cuda
