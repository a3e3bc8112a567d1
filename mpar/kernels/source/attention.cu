// A block takes one token of qkv [batch, length, width], and turns the pairs in its first `heads` heads.
KERNEL rotate(T* qkv, const W* cosines, const W* sines, Int length, Int width, Int heads, Int pairs) {
  qkv += blockIdx.x * width;
  Int table = blockIdx.x % length * pairs;
  for (T* head = qkv; head < qkv + heads * 2 * pairs; head += 2 * pairs)
    ALONG_ROW(i, pairs) {
      W first = (W)head[i], second = (W)head[pairs + i], c = cosines[table + i], s = sines[table + i];
      head[i] = (T)(first * c - second * s);
      head[pairs + i] = (T)(second * c + first * s);
    }
}

// A block takes one query's scores. The queries of a tile are the last `tile` positions of the keys.
KERNEL causal_exp(const W* scores, T* weights, W* totals, Int keys, Int tile, W scale) {
  scores += blockIdx.x * keys, weights += blockIdx.x * keys;
  Int visible = keys - tile + blockIdx.x % tile + 1;
  W peak = LOWEST, sum = 0;
  REDUCING_ROW(i, visible, max: peak) peak = scores[i] > peak ? scores[i] : peak;
  peak = block_max(peak);
  REDUCING_ROW(i, keys, +: sum) {
    W weight = i < visible ? exponential((scores[i] - peak) * scale) : 0;
    weights[i] = (T)weight, sum += weight;
  }
  sum = block_sum(sum);
  if (threadIdx.x == 0) totals[blockIdx.x] = sum;
}

KERNEL softmax_backward(const T* weights, const W* dweights, const W* means, T* dscores, Int keys) {
  Int row = blockIdx.x * keys;
  ALONG_ROW(i, keys) dscores[row + i] = (T)((dweights[row + i] - means[blockIdx.x]) * (W)weights[row + i]);
}
