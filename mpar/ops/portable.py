"""exp, log, sine and cosine on float64 arrays, with the same bits on every machine.

libm's and NumPy's versions differ in the last bit from one CPU to the next. These use only operations
that IEEE 754 defines exactly, one to an array call so that no compiler can fuse two. They are accurate
to a few units in the last place.
"""

import math
from collections.abc import Sequence

import numpy as np

from mpar.arrays import Array, module_of

# Constants in pieces with short mantissas, so that an integer times a piece is exact.
LN2 = (float.fromhex("0x1.62e42feep-1"), float.fromhex("0x1.a39ef35793c76p-33"))
HALF_PI = (float.fromhex("0x1.921fb544p0"), float.fromhex("0x1.0b4611a6p-34"), float.fromhex("0x1.3198a2e037073p-69"))
EXP_LIMIT = 700.0

EXP_SERIES = [1 / math.factorial(n) for n in range(13)]
SIN_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9)]
COS_SERIES = [(-1) ** n / math.factorial(2 * n) for n in range(9)]
ATANH_SERIES = [1 / (2 * n + 1) for n in range(11)]
# A Chebyshev fit of erfc(z) * exp(z^2) / u, as a polynomial in 2u - 1, where u = 1 / (1 + z/2).
ERFC_SERIES = [
    0.5107913526210118,
    0.34358034220690536,
    0.13973604627794017,
    0.018221115753413866,
    -0.010755330940551767,
    -0.0032395925326627493,
    0.0015453059501721663,
    0.00041864800911864327,
    -0.00033153596951670036,
    -1.7185510228970984e-05,
    7.223078005558086e-05,
    -1.7075587078862068e-05,
    -1.0830840140061017e-05,
    8.064338825028904e-06,
    -6.061660648176088e-07,
    -1.8303070086835044e-06,
    1.0753034265368385e-06,
    1.0360790539807586e-08,
    -3.7262437397408343e-07,
    1.5349222085928225e-07,
    6.651691098356388e-08,
    -5.297335962428669e-08,
    -5.021930669720097e-09,
    6.86212563148957e-09,
]


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total = x * coefficients[-1]
    for coefficient in coefficients[-2:0:-1]:
        total += coefficient
        total *= x
    total += coefficients[0]
    return total


def _reduced(x: Array, period: Sequence[float]) -> tuple[Array, Array]:
    """k and r, with x = k * period + r."""
    k = module_of(x).rint(x * (1 / (period[0] + period[1])))
    r = x - k * period[0]
    for piece in period[1:]:
        r -= k * piece
    return k, r


def exp(x: Array) -> Array:
    """0 below -700, for -inf too, and exp(700) above 700."""
    k, r = _reduced(module_of(x).clip(x, -EXP_LIMIT, EXP_LIMIT), LN2)
    result = _polynomial(r, EXP_SERIES)
    exponent = k.astype(np.int64)
    exponent += 1023
    exponent <<= 52
    result *= exponent.view(np.float64)  # 2^k
    result *= x >= -EXP_LIMIT
    return result


def log(x: Array) -> Array:
    """For positive x."""
    xp = module_of(x)
    fraction, exponent = xp.frexp(x)
    small = fraction < math.sqrt(0.5)
    fraction, k = xp.where(small, fraction * 2, fraction), exponent.astype(np.float64) - small
    s = (fraction - 1) / (fraction + 1)  # log(fraction) = 2 atanh(s)
    return (_polynomial(s * s, ATANH_SERIES) * s * 2 + k * LN2[1]) + k * LN2[0]


def sin_cos(x: Array) -> tuple[Array, Array]:
    """For host arrays. Fully accurate up to |x| = 1.6e6."""
    k, r = _reduced(x, HALF_PI)
    sin, cos = _polynomial(r * r, SIN_SERIES) * r, _polynomial(r * r, COS_SERIES)
    quadrant = k.astype(np.int64) % 4
    return np.choose(quadrant, [sin, cos, -sin, -cos]), np.choose(quadrant, [cos, -sin, -cos, sin])


def scaled_erfc(z: Array) -> Array:
    """erfc(z) * exp(z^2), for z >= 0 of any floating type. NumPy has no erf."""
    u = 1 / (1 + z / 2)
    return _polynomial(2 * u - 1, ERFC_SERIES) * u
