// Causal attention for a CPU, whose BLAS is slow on products this small. A block takes one key head of one
// sequence, and that head's queries LANES at a time. Scores are held as [keys, LANES], so that each step of a
// softmax is one operation on a vector of queries. Heads are copied out and padded with zeros to multiples of
// LANES, which spares every loop an edge case.

#ifdef __AVX512F__
static constexpr int WIDE = 16;
#elif defined(__AVX__)
static constexpr int WIDE = 8;
#else
static constexpr int WIDE = 4;
#endif
static constexpr int LANES = 2 * WIDE;
typedef W Vector __attribute__((vector_size(WIDE * sizeof(W)), aligned(sizeof(W)), may_alias));

static Int padded(Int n) { return (n + LANES - 1) / LANES * LANES; }

// c[rows, columns] = or += a[rows, inner] @ b[inner, columns]. a[m, k] is at m * row_step + k * inner_step.
template <bool ADD>
static void multiply(W* c, const W* a, Int row_step, Int inner_step, const W* b, Int rows, Int inner, Int columns) {
  for (Int n = 0; n < columns; n += LANES)
    for (Int m = 0; m < rows; m += 4) {
      Vector sums[4][2] = {};
      for (Int k = 0; k < inner; ++k) {
        Vector left = *(const Vector*)(b + k * columns + n), right = *(const Vector*)(b + k * columns + n + WIDE);
#ifdef __AVX__
        asm("" : "+v"(left), "+v"(right));  // in registers: GCC would load them again for each row
#endif
        for (int i = 0; i < 4; ++i) {
          W factor = a[(m + i) * row_step + k * inner_step];
          sums[i][0] += factor * left, sums[i][1] += factor * right;
        }
      }
      for (int i = 0; i < 4; ++i) {
        Vector* to = (Vector*)(c + (m + i) * columns + n);
        for (int j = 0; j < 2; ++j) to[j] = ADD ? to[j] + sums[i][j] : sums[i][j];
      }
    }
}

// [rows, columns] of zeros, for as long as a block runs.
struct Matrix {
  Int rows, columns;
  W *memory, *at;
  Matrix(Int rows, Int columns) : rows(rows), columns(columns) {
    memory = (W*)__builtin_calloc(rows * columns + 16, sizeof(W));
    at = (W*)(((Int)memory + 63) / 64 * 64);  // on a cache line
  }
  ~Matrix() { __builtin_free(memory); }

  // From or to `count` tokens, `step` apart, of `dim` values each. The processor does not foresee such steps.
  void load(const W* from, Int step, Int count, Int dim) {
    for (Int n = 0; n < count; ++n) {
      for (Int i = 0; i < dim; i += 16) __builtin_prefetch(from + (n + LANES) * step + i);
      ALONG_ROW(i, dim) at[n * columns + i] = from[n * step + i];
    }
    ALONG_ROW(i, (rows - count) * columns) at[count * columns + i] = 0;
  }
  void store(W* to, Int step, Int count, Int dim, W factor) const {
    for (Int n = 0; n < count; ++n) {
      for (Int i = 0; i < dim; i += 16) __builtin_prefetch(to + (n + LANES) * step + i, 1);
      ALONG_ROW(i, dim) to[n * step + i] = at[n * columns + i] * factor;
    }
  }
  void transpose(const Matrix& other) {
    for (Int n = 0; n < rows; ++n)
      for (int i = 0; i < LANES; ++i) at[n * LANES + i] = other.at[i * other.columns + n];
  }
};

// A block's keys and values, and where its arrays begin. A token has `wide` values in qkv and `narrow` in the output.
struct Head {
  Int narrow, wide, queries, keys, values, outputs;
  Matrix k, v;
  Head(Int block, const T* qkv, Int length, Int kv, Int group, Int dim)
      : k(padded(length), padded(dim)), v(padded(length), padded(dim)) {
    narrow = kv * group * dim, wide = narrow + 2 * kv * dim;
    Int token = block / kv * length, head = block % kv;
    queries = token * wide + head * group * dim, outputs = token * narrow + head * group * dim;
    keys = token * wide + narrow + head * dim, values = keys + kv * dim;
    k.load(qkv + keys, wide, length, dim);
    v.load(qkv + values, wide, length, dim);
  }
};

// qkv: [batch, length, (group + 2) * kv * dim] -> out: [batch, length, kv * group * dim]. Each block leaves its
// softmaxes, tile after tile, in `saved` elements of `weights`.
KERNEL attend(const T* qkv, T* out, W* weights, Int saved, Int length, Int kv, Int group, Int dim, W scale) {
  Head h(blockIdx.x, qkv, length, kv, group, dim);
  Int d = padded(dim);
  Matrix q(LANES, d), turned(d, LANES), mixed(LANES, d);
  weights += blockIdx.x * saved;
  for (Int column = 0; column < group * dim; column += dim)
    for (Int first = 0; first < length; first += LANES) {
      Int keys = first + LANES, count = keys < length ? LANES : length - first;
      q.load(qkv + h.queries + first * h.wide + column, h.wide, count, dim);
      turned.transpose(q);
      multiply<false>(weights, h.k.at, d, 1, turned.at, keys, dim, LANES);
      W peak[LANES], total[LANES] = {};
      for (int n = 0; n < LANES; ++n) ALONG_ROW(i, n) weights[(first + n) * LANES + i] = -__builtin_inff();
      ALONG_ROW(i, LANES) peak[i] = LOWEST;
      for (W* row = weights; row < weights + keys * LANES; row += LANES)
        ALONG_ROW(i, LANES) peak[i] = row[i] > peak[i] ? row[i] : peak[i];
      for (W* row = weights; row < weights + keys * LANES; row += LANES)
        ALONG_ROW(i, LANES) total[i] += row[i] = exponential((row[i] - peak[i]) * scale);
      ALONG_ROW(i, LANES) total[i] = 1 / total[i];
      for (W* row = weights; row < weights + keys * LANES; row += LANES) ALONG_ROW(i, LANES) row[i] *= total[i];
      multiply<false>(mixed.at, weights, 1, LANES, h.v.at, LANES, keys, d);
      mixed.store(out + h.outputs + first * h.narrow + column, h.narrow, count, dim, 1);
      weights += keys * LANES;
    }
}

KERNEL attend_backward(const T* qkv, const W* weights, const T* dout, T* dqkv, Int saved, Int length, Int kv,
                       Int group, Int dim, W scale) {
  Head h(blockIdx.x, qkv, length, kv, group, dim);
  Int d = padded(dim);
  Matrix dk(padded(length), d), dv(padded(length), d), dscores(padded(length), LANES);
  Matrix q(LANES, d), dq(LANES, d), dmixed(LANES, d), turned(d, LANES);
  weights += blockIdx.x * saved;
  for (Int column = 0; column < group * dim; column += dim)
    for (Int first = 0; first < length; first += LANES) {
      Int keys = first + LANES, count = keys < length ? LANES : length - first;
      q.load(qkv + h.queries + first * h.wide + column, h.wide, count, dim);
      dmixed.load(dout + h.outputs + first * h.narrow + column, h.narrow, count, dim);
      turned.transpose(dmixed);
      multiply<false>(dscores.at, h.v.at, d, 1, turned.at, keys, dim, LANES);  // the weights' gradient, so far
      W mean[LANES] = {};
      for (Int n = 0; n < keys * LANES; n += LANES) ALONG_ROW(i, LANES) mean[i] += dscores.at[n + i] * weights[n + i];
      for (Int n = 0; n < keys * LANES; n += LANES)
        ALONG_ROW(i, LANES) dscores.at[n + i] = (dscores.at[n + i] - mean[i]) * weights[n + i];
      multiply<false>(dq.at, dscores.at, 1, LANES, h.k.at, LANES, keys, d);
      multiply<true>(dk.at, dscores.at, LANES, 1, q.at, keys, LANES, d);
      multiply<true>(dv.at, weights, LANES, 1, dmixed.at, keys, LANES, d);
      dq.store(dqkv + h.queries + first * h.wide + column, h.wide, count, dim, scale);
      weights += keys * LANES;
    }
  dk.store(dqkv + h.keys, h.wide, length, dim, scale);
  dv.store(dqkv + h.values, h.wide, length, dim, 1);
}

KERNEL attention_lanes(Int* lanes) { *lanes = LANES; }
