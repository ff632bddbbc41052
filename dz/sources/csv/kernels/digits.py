"""From the bytes of a cell to its number, rounded as `float` rounds it. What is not plainly a number is declined."""

import numpy as np

from dz.core.kernels.intrinsics import below, byte_at, high_product, high_zeros, inlined, low_zeros, shifted, word_at
from dz.core.schema import Array

_MINUS, _PLUS, _ZERO, _E = b"-+0e"
_EACH = 0x0101010101010101
_HIGH_HALVES = ~(0x0F * _EACH)
_EXACT = 2**53
_LEAST_POWER, _EXACT_POWER = -200, 22
_TENS = np.array([10**n for n in range(20)], np.uint64).view(np.int64)
_FLOAT_TENS = np.array([float(10**n) for n in range(_EXACT_POWER + 1)])


def _fives() -> Array:
    """The leading 128 bits of 5 to the power of -1, -2 and so on, as Eisel and Lemire's method wants them."""
    rows = []
    for n in range(1, 1 - _LEAST_POWER):
        bits = (5**n).bit_length()
        value = (1 << (bits + 127 if n <= 27 else 2 * bits + 128)) // 5**n + 1
        rows.append(divmod(value >> max(0, value.bit_length() - 128), 2**64))
    return np.array(rows, np.uint64).view(np.int64)


_FIVES = _fives()


@inlined
def _not_digits(word: int) -> int:
    """Some bits of each byte above 9."""
    return (word | (word + 6 * _EACH)) & _HIGH_HALVES


@inlined
def _value(word: int) -> int:
    """Of eight digits, the lowest byte first."""
    word = (word * 10 + (word >> 8)) & 0x00FF00FF00FF00FF
    word = (word * 100 + (word >> 16)) & 0x0000FFFF0000FFFF
    return (word * 10000 + (word >> 32)) & 0xFFFFFFFF


@inlined
def _unsigned(word: int, size: int) -> tuple[int, int, bool, bool]:
    """A cell of 1 to 8 bytes without its minus: its digits' values in the top bytes of a word, and how many there are.

    Also whether it had a minus, and whether it has a leading zero, as 007 has.
    """
    minus = word & 0xFF == _MINUS
    word, size = (shifted(word, 8) if minus else word) ^ (_ZERO * _EACH), size - minus
    padded = (word & 0xFF == 0) & (word & 0xFF00 < 0xA00) & (size > 1)
    return word << ((64 - 8 * size) & 63), size, minus, padded


@inlined
def short_whole(word: int, size: int) -> tuple[bool, int]:
    """`whole` for a cell of 1 to 8 bytes, with no branch."""
    word, size, minus, padded = _unsigned(word, size)
    value = _value(word)
    return (_not_digits(word) == 0) & (size > 0) & (not padded), -value if minus else value


@inlined
def short_fraction(word: int, size: int, decimal: int) -> tuple[bool, float]:
    """`fraction` for a cell of 1 to 8 bytes that has no exponent, with no branch and no table."""
    word, size, minus, padded = _unsigned(word, size)
    differs = word ^ ((decimal ^ _ZERO) * _EACH)
    matches = (differs - _EACH) & ~differs & (_EACH << 7)
    point = shifted(matches & -matches, 7)  # The lowest bit of the first byte that is the decimal sign, or 0.
    ahead = point - 1
    word = (word & (~ahead << 8)) | (word & ahead) << 8 if point else word
    decimals = shifted(point * 0x0706050403020100, 56)
    scale = (10.0 if decimals & 1 else 1.0) * (100.0 if decimals & 2 else 1.0) * (10_000.0 if decimals & 4 else 1.0)
    value = _value(word)
    # Both numbers are exact as floats, so the one division rounds correctly.
    number = float(np.int32(-value if minus else value)) / scale
    return (_not_digits(word) == 0) & (size > (point != 0)) & (not padded), number


@inlined
def _digits(at: int, limit: int, value: int) -> tuple[int, int]:
    """Append the digits at `at` to `value`, eight at a time, and say where they end. It stops short of 20 in all."""
    while True:
        word = word_at(at, limit) ^ (_ZERO * _EACH)
        count = low_zeros(_not_digits(word)) >> 3
        if count == 0 or not below(value, _TENS[19 - count]):
            return at, value
        value = value * _TENS[count] + _value(word << 64 - 8 * count)
        at += count
        if count < 8:
            return at, value


@inlined
def whole(start: int, stop: int, limit: int) -> tuple[bool, int]:
    """Whether the cell is a whole number that int64 holds, and no code such as 007; and that number."""
    minus = byte_at(start) == _MINUS
    start += minus
    at, value = _digits(start, limit, 0)
    plain = (at == stop) & (at > start) & (value >= 0) & ((at == start + 1) | (byte_at(start) != _ZERO))
    return plain, -value if minus else value


@inlined
def fraction(start: int, stop: int, limit: int, decimal: int) -> tuple[bool, float]:
    """The same for a number below 2**53 that may have the `decimal` sign and an exponent. -0 gives 0."""
    minus = byte_at(start) == _MINUS
    start += minus
    at, value = _digits(start, limit, 0)
    count, power = at - start, 0
    if (count > 1) & (byte_at(start) == _ZERO):
        return False, 0.0
    if at < stop and byte_at(at) == decimal:
        first = at + 1
        at, value = _digits(first, limit, value)
        power = first - at
    if count - power == 0:
        return False, 0.0
    if at < stop and byte_at(at) | 0x20 == _E:
        sign = byte_at(at + 1)
        first = at + 1 + (at + 1 < stop and (sign == _MINUS) | (sign == _PLUS))
        at, exponent = _digits(first, limit, 0)
        if not 0 < at - first <= 3:
            return False, 0.0
        power += -exponent if sign == _MINUS else exponent
    if 0 <= value <= _EXACT and abs(power) <= _EXACT_POWER:
        number = value / _FLOAT_TENS[-power] if power <= 0 else value * _FLOAT_TENS[power]
    elif _LEAST_POWER <= power < 0:
        number = _nearest(value, power) if value else 0.0
    else:
        return False, 0.0
    return (at == stop) & (number < _EXACT), number * (1 - 2 * minus) + 0.0


@inlined
def _nearest(value: int, power: int) -> float:
    """The float nearest to the unsigned `value` times 10 to the negative `power`.

    See Lemire, "Number Parsing at a Gigabyte per Second" (2021). Mushtak and Lemire (2023) prove that two products
    always suffice.
    """
    zeros = high_zeros(value)
    value <<= zeros
    high, low = high_product(value, _FIVES[-power - 1, 0]), value * _FIVES[-power - 1, 0]
    if high & 0x1FF == 0x1FF:
        more = high_product(value, _FIVES[-power - 1, 1])
        low += more
        high += below(low, more)
    spare = 9 + (high < 0)
    bits = shifted(high, spare)  # 54 of them.
    if below(low, 2) and power >= -4 and bits & 3 == 1 and bits << spare == high:
        bits -= 1  # Exactly halfway, where the even neighbour is below.
    exponent = (217706 * power >> 16) + spare - zeros + 2
    # Adding the leading bit to the exponent's field also covers a mantissa that rounds up to the next power of two.
    number: float = np.int64(((exponent + 1074) << 52) + ((bits + 1) >> 1)).view(np.float64)
    return number
