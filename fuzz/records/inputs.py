"""Random records: sound ones in all their spellings, and damage to them."""

import struct
from fractions import Fraction
from random import Random

# Their lengths take each way through the hash. The first letter says what a key usually holds.
KEYS = [b"f", b"i2", b"s_3", b"f_four", b"i_eight_", b"s_of_seventeen___", b"f_of_sixteen____", b"i\0", b"s\0\0", b""]
_FIELD_NUMBERS = {b"s": 1, b"f": 2, b"i": 3}


def varint(value: int, padding: int = 0) -> bytes:
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] + [0] * padding
    return bytes([*(x | 0x80 for x in groups[:-1]), groups[-1]])


class Writer:
    """Each choice is an odd one with the chance `oddness`."""

    def __init__(self, random: Random, oddness: float) -> None:
        self.random, self.oddness = random, oddness

    def is_odd(self, factor: float = 1) -> bool:
        return self.random.random() < self.oddness * factor

    def field(self, number: int, body: bytes) -> bytes:
        random, length = self.random, len(body)
        if self.is_odd(0.1):
            length = random.choice([length + 1, max(length - 1, 0), 2**31 - 1, 2**31, 2**32 + length, 2**64 - 1])
        return varint(number << 3 | 2, self.is_odd(0.05)) + varint(length, self.is_odd() * random.randrange(11)) + body

    def unknown(self, factor: float) -> bytes:
        if not self.is_odd(factor):
            return b""
        number = self.random.choice([4, 15, 300])
        others = (
            varint(number << 3 | kind) + body for kind, body in ((0, varint(2**40)), (1, bytes(8)), (5, bytes(4)))
        )
        return self.random.choice([self.field(number, self.random.randbytes(3)), *others])

    def values(self, kind: bytes, count: int) -> bytes:
        random = self.random
        if kind == b"s":
            return b"".join(self.field(1, random.randbytes(random.choice([0, 1, 5, 9, 140]))) for _ in range(count))
        if kind == b"f":
            items, tag = [random.randbytes(4) for _ in range(count)], b"\x0d"
        else:
            items, tag = [varint(random.getrandbits(random.choice([3, 8, 35, 64]))) for _ in range(count)], b"\x08"
        return b"".join(tag + x for x in items) if random.random() < 0.3 else self.field(1, b"".join(items))

    def feature(self, key: bytes) -> bytes:
        if self.is_odd():
            return b""
        kind = self.random.choice([*_FIELD_NUMBERS]) if self.is_odd(0.3) else key[:1].strip(b"?") or b"i"
        count = self.random.choice([0, 1, 3, 4, 40]) if self.is_odd(3) else 2
        runs = [self.values(kind, count) for _ in range(1 + self.is_odd(0.3))]
        return self.field(_FIELD_NUMBERS[kind], b"".join(runs) + self.unknown(0.3)) + self.unknown(0.3)

    def entries(self, value_of) -> bytes:
        random = self.random
        keys = [key for key in KEYS if random.random() < 0.8] + [random.choice(KEYS) for _ in range(self.is_odd(5))]
        keys += [random.choice(KEYS)[:-1] + random.choice([b"?", b"??"]) for _ in range(random.randrange(2))]
        random.shuffle(keys)
        pairs = ([self.field(1, key), self.field(2, value_of(key))][:: 1 - 2 * self.is_odd(0.3)] for key in keys)
        return b"".join(self.field(1, b"".join(pair) + self.unknown(0.05)) + self.unknown(0.05) for pair in pairs)

    def example(self) -> bytes:
        parts = range(1 + self.is_odd(5))
        return b"".join(self.unknown(5) + self.field(1, self.entries(self.feature)) for _ in parts) + self.unknown(5)

    def sequence_example(self) -> bytes:
        def steps(key: bytes) -> bytes:
            return b"".join(self.field(1, self.feature(key)) for _ in range(self.random.randrange(4)))

        return b"".join([self.example(), self.field(2, self.entries(steps))][:: self.random.choice([1, -1])])

    def integer(self) -> bytes:
        random = self.random
        edge = random.choice([2**31, 2**32, 2**63, 2**64, 10**20]) + random.randrange(-2, 3)
        return self._decorated(b"%d" % (edge if self.is_odd(5) else random.getrandbits(random.randrange(1, 31))))

    def real(self) -> bytes:
        """Often lies at or next to a tie between two floats."""
        random = self.random
        code, bits = random.choice([("f", 31), ("d", 63)])
        first = random.getrandbits(random.choice([bits, bits, bits - 8, 5])) % ((1 << bits) - (1 << bits - 8) - 1)
        first = random.choice([first, first >> 6 | 15 << bits - 5])  # or of an everyday size
        low, high = (struct.unpack(code, x.to_bytes(bits // 8 + 1, "little"))[0] for x in (first, first + 1))
        tie = (Fraction(low) + Fraction(high)) / 2
        places = tie.denominator.bit_length() - 1
        digits = b"%d" % (tie.numerator * 5**places)
        kept = random.choice([9, 17, 19, 20, 25, len(digits)])
        head = b"%d" % (int(digits[:kept]) + random.randrange(2))
        spellings = [
            b"%se%d" % (head, max(len(digits) - kept, 0) - places),
            b"%s.%s%de%d" % (digits, b"0" * random.choice([0, 3, 900]), random.randrange(2), -places),
            repr(low).encode(),
            b"%.*f" % (random.randrange(12), random.lognormvariate(0, 6)),
            b"%de%d" % (random.getrandbits(random.randrange(1, 70)), random.randrange(-350, 330)),
            low.hex().encode().replace(b"p", random.choice([b"p", b"8p", b"80000000000000001P"])),
            random.choice([b"inf", b"Infinity", b"nan", b"NAN(x_y)", b"0", b"0.", b".0e999999999999999", b"0x1F"]),
        ]
        return self._decorated(random.choice(spellings))

    def _decorated(self, numeral: bytes) -> bytes:
        before, after = (self.random.choice([b" ", b"\t\v", b"\f"]) * self.is_odd(5) for _ in range(2))
        return before + self.random.choice([b"", b"", b"-", b"+"]) + numeral + after

    def csv_line(self, kinds: str, delimiter: bytes) -> bytes:
        random = self.random

        def text() -> bytes:
            return bytes(random.choices(b'ab",|\n\0' if self.is_odd(8) else b"abc ", k=random.randrange(6)))

        def field(kind: str) -> bytes:
            body = {"i": self.integer, "f": self.real, "s": text}[kind]()
            body = random.choice([b"", b"NA", b'N"A']) if self.is_odd(3) else body
            return b'"%s"' % body.replace(b'"', b'""') if random.random() < 0.2 else body

        ending = random.choice([b"\n", b"\r\n", delimiter, delimiter + b"1"]) * self.is_odd(3)
        return delimiter.join(map(field, kinds[: len(kinds) - self.is_odd()])) + ending


def damaged(random: Random, record: bytes, alphabet: bytes) -> bytes:
    """Cuts the record short, or changes, adds or drops a few bytes."""
    for _ in range(random.choice([1, 1, 1, 2, 4])):
        at, byte = random.randrange(len(record) + 1), bytes([random.choice([*alphabet, random.randrange(256)])])
        head, tail = record[:at], record[at:]
        record = random.choice([head, head + byte + tail[1:], head + byte + tail, head + tail[1:], head + byte])
    return record
