"""Random damage to bytes, for the targets to share."""

_EDGE_NUMBERS = (0, 1, 2**7, 2**8 - 1, 2**15, 2**16 - 1, 2**30, 2**31 - 1, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1)


def pick(rng, choices):
    """One of a sequence. `rng.choice` would turn it into an array first."""
    return choices[rng.integers(len(choices))]


def mutate(rng, data, words=(), *, within=None):
    """`data` after one to three random changes.

    `words` are byte strings that mean something in the format, and `within` keeps the changes to the first so many
    bytes.
    """
    data = bytearray(data)
    mutators = (*MUTATORS, *[_word_writer(words)] * (4 if words else 0))
    for _ in range(pick(rng, (1, 1, 2, 3))):
        if data:
            position = int(rng.integers(min(len(data), within or len(data))))
            pick(rng, mutators)(rng, data, position)
    return bytes(data)


def flip_bit(rng, data, position):
    data[position] ^= 1 << int(rng.integers(8))


def set_byte(rng, data, position):
    data[position] = int(rng.integers(256))


def nudge_byte(rng, data, position):
    data[position] = (data[position] + pick(rng, (-1, 1))) % 256


def write_edge_number(rng, data, position):
    """A length or an offset at the edge of an integer type."""
    width = min(pick(rng, (2, 4, 8)), len(data) - position)
    data[position : position + width] = pick(rng, _EDGE_NUMBERS).to_bytes(8, "little")[:width]


def truncate(rng, data, position):
    del data[position:]


def delete_range(rng, data, position):
    del data[position : position + int(rng.integers(1, 17))]


def insert_noise(rng, data, position):
    data[position:position] = rng.bytes(int(rng.integers(1, 9)))


def repeat_range(rng, data, position):
    data[position:position] = data[position : position + int(rng.integers(1, 33))] * pick(rng, (1, 2, 200))


def copy_from_elsewhere(rng, data, position):
    start = int(rng.integers(len(data)))
    copied = data[start : start + int(rng.integers(1, 33))]
    data[position : position + len(copied)] = copied


def _word_writer(words):
    def write_word(rng, data, position):
        word = pick(rng, words)
        data[position : position + pick(rng, (0, 1, len(word)))] = word

    return write_word


# Each changes a `bytearray` in place, at a position.
MUTATORS = (
    flip_bit,
    set_byte,
    nudge_byte,
    write_edge_number,
    truncate,
    delete_range,
    insert_noise,
    repeat_range,
    copy_from_elsewhere,
)
