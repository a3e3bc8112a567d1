// A block takes one token of qkv [batch, length, width], and turns the leading pairs of its first `heads` heads.
KERNEL rotate(T* qkv, const W* cosines, const W* sines, Int length, Int width, Int heads, Int dim, Int pairs) {
  qkv += blockIdx.x * width;
  Int table = blockIdx.x % length * pairs;
  for (T* head = qkv; head < qkv + heads * dim; head += dim)
    ALONG_ROW(i, pairs) {
      W first = (W)head[i], second = (W)head[pairs + i], c = cosines[table + i], s = sines[table + i];
      head[i] = (T)(first * c - second * s);
      head[pairs + i] = (T)(second * c + first * s);
    }
}

// A block takes one query's scores, of [sequences, rows, keys]. `firsts` and `stops` are the mask of those sequences,
// each of which has `length` queries; the tile has `tile` of them, from `offset` on. Unless `has_peaks`, it finds them.
KERNEL masked_exp(const W* scores, const Int* firsts, const Int* stops, T* weights, W* peaks, W* totals, Int rows,
                  Int keys, Int length, Int offset, Int tile, Int has_peaks, W scale) {
  scores += blockIdx.x * keys, weights += blockIdx.x * keys;
  Int query = blockIdx.x / rows * length + offset + blockIdx.x % tile, first = firsts[query], stop = stops[query];
  W peak = LOWEST, sum = 0;
  if (has_peaks) {
    peak = peaks[blockIdx.x];
  } else {
    REDUCING_ROW(i, stop - first, max: peak) peak = scores[first + i] > peak ? scores[first + i] : peak;
    peak = block_max(peak);
  }
  REDUCING_ROW(i, keys, +: sum) {
    W weight = first <= i && i < stop ? exponential((scores[i] - peak) * scale) : 0;
    weights[i] = (T)weight, sum += weight;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0 && !has_peaks) peaks[blockIdx.x] = peak, totals[blockIdx.x] = sum;
}

KERNEL softmax_backward(const T* weights, const W* dweights, const W* means, T* dscores, Int keys) {
  Int row = blockIdx.x * keys;
  ALONG_ROW(i, keys) dscores[row + i] = (T)((dweights[row + i] - means[blockIdx.x]) * (W)weights[row + i]);
}
