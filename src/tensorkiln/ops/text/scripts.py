"""The script of each code point, by ICU's numbers and RE2's tables."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

import numpy as np

from tensorkiln import hlo
from tensorkiln.dtypes import I32, U8
from tensorkiln.errors import InvalidArgumentError
from tensorkiln.hlo import Value, code_points
from tensorkiln.hlo.code_points import BLOCK_BITS, CodePointTable
from tensorkiln.ops.element_checks import is_below
from tensorkiln.ops.registry import Lowerings
from tensorkiln.ops.text.character_classes import all_characters
from tensorkiln.ops.text.patterns import compiled

op = Lowerings(__name__, cpu_only=True)

_UNKNOWN, _INVALID = 103, -1
# In the order of their numbers. A dash stands for one that no character has.
_NAMES = """
    Common Inherited Arabic Armenian Bengali Bopomofo Cherokee Coptic Cyrillic Deseret Devanagari Ethiopic Georgian
    Gothic Greek Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada Katakana Khmer Lao Latin Malayalam Mongolian
    Myanmar Ogham Old_Italic Oriya Runic Sinhala Syriac Tamil Telugu Thaana Thai Tibetan Canadian_Aboriginal Yi
    Tagalog Hanunoo Buhid Tagbanwa Braille Cypriot Limbu Linear_B Osmanya Shavian Tai_Le Ugaritic - Buginese
    Glagolitic Kharoshthi Syloti_Nagri New_Tai_Lue Tifinagh Old_Persian Balinese Batak - Brahmi Cham - - - -
    Egyptian_Hieroglyphs - - - Pahawh_Hmong Old_Hungarian - Javanese Kayah_Li - - Lepcha Linear_A Mandaic -
    Meroitic_Hieroglyphs Nko Old_Turkic Old_Permic Phags_Pa Phoenician Miao - - - - - - Vai - Cuneiform - - Carian -
    Tai_Tham Lycian Lydian Ol_Chiki Rejang Saurashtra SignWriting Sundanese - Meetei_Mayek Imperial_Aramaic Avestan
    Chakma - Kaithi Manichaean Inscriptional_Pahlavi Psalter_Pahlavi - Inscriptional_Parthian Samaritan Tai_Viet - -
    Bamum Lisu - Old_South_Arabian Bassa_Vah Duployan Elbasan Grantha - - Mende_Kikakui Meroitic_Cursive
    Old_North_Arabian Nabataean Palmyrene Khudawadi Warang_Citi - - Mro Nushu Sharada Sora_Sompeng Takri Tangut -
    Anatolian_Hieroglyphs Khojki Tirhuta Caucasian_Albanian Mahajani Ahom Hatran Modi Multani Pau_Cin_Hau Siddham
    Adlam Bhaiksuki Marchen Newa Osage - - - Masaram_Gondi Soyombo Zanabazar_Square Dogra Gunjala_Gondi Makasar
    Medefaidrin Hanifi_Rohingya Sogdian Old_Sogdian Elymaic Nyiakeng_Puachue_Hmong Nandinagari Wancho Chorasmian
    Dives_Akuru Khitan_Small_Script Yezidi Cypro_Minoan Old_Uyghur Tangsa Toto Vithkuqi Kawi Nag_Mundari - Garay
    Gurung_Khema Kirat_Rai Ol_Onal Sunuwar Todhri Tulu_Tigalari
"""


@cache
def _scripts() -> CodePointTable:
    characters, scripts = all_characters(), np.full(code_points.COUNT, _UNKNOWN, U8)
    # Searching only where there are characters takes a seventh of the time.
    blocks = [run.span() for run in compiled(rb"[\pL\pM\pN\pP\pS\pZ\p{Cc}\p{Cf}]+").finditer(characters)]
    assigned = b"".join(characters[start:stop] for start, stop in blocks)
    for number, name in enumerate(_NAMES.split()):
        with suppress(InvalidArgumentError):  # An older RE2 lacks the newest scripts.
            for run in compiled(rb"\p{%s}+" % name.encode()).finditer(assigned):
                scripts[np.frombuffer(run[0].decode().encode("utf-32-le"), "<u4")] = number
    return code_points.packed(scripts)


def look_up(table: CodePointTable, points: Value, invalid: int) -> Value:
    """Gives the s32 value of each s32 code point."""
    numbers, values = map(hlo.constant, code_points.in_blocks(table))
    block = hlo.convert(hlo.gather(numbers, [points >> BLOCK_BITS]), I32)
    found = hlo.gather(values, [block << BLOCK_BITS | points & (1 << BLOCK_BITS) - 1])
    return hlo.select(is_below(points, code_points.COUNT), hlo.convert(found, I32), invalid)


@op("UnicodeScript", inputs=["input: int32"], outputs=["output: int32"])
def unicode_script(points: Value) -> Value:
    return look_up(_scripts(), points, _INVALID)
