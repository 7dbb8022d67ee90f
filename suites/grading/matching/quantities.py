"""Find dates and numbers in a text, and give each a key that does not depend on how it is written."""

from decimal import Decimal

import regex


def _listed(words: str) -> list[str]:
    return words.split()


MONTHS = _listed("january february march april may june july august september october november december")
_MONTH = "|".join(f"{name[:3]}(?:{name[3:]})?" for name in MONTHS) + "|sept"
_DAY = r"(?P<day>3[01]|[12]\d|0?[1-9])(?:st|nd|rd|th)?"
_YEAR = r"(?P<year>\d{4})"
_NAMED = rf"(?P<month>{_MONTH})\b\.?"
_DATES = (
    rf"{_YEAR}(?P<mark>[-/.])(?P<month>1[0-2]|0?[1-9])(?P=mark){_DAY}(?:[T ]00:00(?::00)?)?",
    rf"{_YEAR} ?[年년] ?(?P<month>\d\d?) ?[月월](?: ?{_DAY} ?[日일])?",
    rf"(?P<first>[0-3]?\d)(?P<mark>[-/.])(?P<second>[0-3]?\d)(?P=mark){_YEAR}",
    rf"{_DAY}(?: of |\.? |-){_NAMED}(?:(?: ?,? |-){_YEAR})?",
    rf"{_NAMED} (?:the )?{_DAY}(?:(?: ?, ?| of | ){_YEAR})?",
    rf"{_NAMED}(?: ?,| of)? {_YEAR}",
)
DATE = "(?i:" + "|".join(_DATES) + r")(?!\d|\p{Latin})"

_SMALL = _listed("zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen")
_SMALL += _listed("sixteen seventeen eighteen nineteen")
_TENS = _listed("twenty thirty forty fifty sixty seventy eighty ninety")
_ORDINALS = _listed("first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth")
_VALUES = {word: value for value, word in enumerate(_SMALL)}
_VALUES |= {word: value for value, word in enumerate(_ORDINALS, 1)}
_VALUES |= {f"{word}th": value for value, word in enumerate(_SMALL) if value > 12}
_VALUES |= {form: 10 * tens for tens, word in enumerate(_TENS, 2) for form in (word, f"{word[:-1]}ieth")}
_SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALE = rf"(?:{'|'.join(_SCALES)})\b"
_UNDER_100 = rf"(?:(?:{'|'.join(_TENS)})[- ](?:{'|'.join(_SMALL[1:10] + _ORDINALS[:9])})|{'|'.join(_VALUES)})\b"
_PRONOUN = r"(?<=\b(?:no|the|which|that|this|any|every) )one\b|one (?:of|who|that|can|might)\b"
_IN_WORDS = rf"(?!{_PRONOUN})(?:{_UNDER_100}|a(?= {_SCALE}))(?: {_SCALE}(?:(?: and)? {_UNDER_100})?)*"
_DIGITS = r"\d{1,3}(?: 000)+(?!\d)|(?<![\w.])\.\d+|"
_DIGITS += r"\d{1,3}(?:,\d{2,3})*,\d{3}(?:\.\d+)?(?!\d)|\d+(?:\.\d+)+|\d+,\d\d?(?![\d,])|\d+"

# Each unit's spellings. The first is its name.
_UNITS = (
    "% percent per_cent|$ dollar usd|€ euro eur|£ pound gbp lb|¥ yen yuan|₹ rupee|kilometre kilometer km|metre meter m"
    "|centimetre centimeter cm|millimetre millimeter mm|mile mi|foot feet ft|inch inche|kilogram kg kilo|gram g"
    "|milligram mg|litre liter|ton tonne|second sec|minute min|hour hr|day|week|month|year yr|°c celsius|°f fahrenheit"
    "|am a.m|pm p.m|bc bce b.c|ad ce a.d|kb|mb|gb|tb"
)
_UNIT_OF = {form.replace("_", " "): forms[0] for forms in map(_listed, _UNITS.split("|")) for form in forms}
_UNIT = "|".join(map(regex.escape, sorted(_UNIT_OF, key=len, reverse=True)))
NUMBER = (
    rf"(?i:(?P<minus>(?<![\w)\-])-|minus |negative )?(?:(?P<unit>[$€£¥₹]) ?)?(?P<minus>(?<=[$€£¥₹])-)?"
    rf"(?:(?P<digits>{_DIGITS})(?:st|nd|rd|th)?(?P<words>(?: {_SCALE})*)|(?P<words>{_IN_WORDS}))"
    rf"(?:[ -]?(?:degrees? )?(?P<unit>{_UNIT})s?)?)(?![\p{{Latin}}\d])"
)
_ROMAN = regex.compile(r"(?=.)(?:XL|L?X{0,3})(?:IX|IV|V?I{0,3})")
_NUMERALS = {"I": 1, "V": 5, "X": 10, "L": 50}


def number_key(match: regex.Match[str]) -> str:
    """A code with leading zeros, or a version with several points, is no quantity and stays as it is."""
    digits = match["digits"] or "0"
    if regex.fullmatch(r"\d+,\d\d?", digits):
        digits = digits.replace(",", ".")
    elif regex.fullmatch(r"[1-9]\d{0,2}(?:\.\d{3}){2,}", digits):
        digits = digits.replace(".", "")
    digits = digits.replace(",", "").replace(" ", "")
    if regex.match(r"0\d\d", digits) or digits.count(".") > 1 or len(digits) > 24:
        return digits
    total = Decimal(0)
    current = Decimal(digits)
    for word in regex.findall(r"\w+", match["words"].lower()):
        if word not in _SCALES:
            current += _VALUES.get(word, int(word == "a"))
        elif word == "hundred":
            current *= 100
        else:
            total += current * _SCALES[word]
            current = Decimal(0)
    sign = "-" if match["minus"] else ""
    return f"{sign}{(total + current).normalize():f}"


def unit_of(match: regex.Match[str]) -> str:
    return _UNIT_OF.get((match["unit"] or "").lower(), "")


def roman_value(word: str) -> int | None:
    if not _ROMAN.fullmatch(word):
        return None
    values = [_NUMERALS[letter] for letter in word]
    return sum(-value if value < after else value for value, after in zip(values, [*values[1:], 0], strict=True))


def date_keys(match: regex.Match[str]) -> tuple[set[str], set[str]]:
    """The keys that it wants as an answer, and those that it offers in a reply: a date also gives its year.

    03-07-1991 can be either of two days. It matches both when they are written plainly, but never 07-03-1991.
    With slashes, a reply is read month first.
    """
    year = match["year"] or ""
    if not match["first"]:
        month = match["month"].lower()
        return _plain_date(year, _month_number(month), int(match["day"] or 0))
    first = int(match["first"])
    second = int(match["second"])
    if max(first, second) > 12 >= min(first, second) or first == second <= 12:
        return _plain_date(year, min(first, second), max(first, second))
    dates = [f"{year}-{first}-{second}", f"{year}-{second}-{first}"]
    offered = dates[:1] if match["mark"] == "/" else dates
    written = f"as written {dates[0]}"
    return {written, *dates}, {written, year, *(f"perhaps {date}" for date in offered)}


def _month_number(month: str) -> int:
    if month.isdigit():
        return int(month)
    return [name[:3] for name in MONTHS].index(month[:3]) + 1


def _plain_date(year: str, month: int, day: int) -> tuple[set[str], set[str]]:
    key = f"{year}-{month}-{day}"
    parts = {year, f"{year}-{month}-0", f"-{month}-{day}", *MONTHS[month - 1 : month]}
    return {key, f"perhaps {key}"}, {key, *parts} - {""}
