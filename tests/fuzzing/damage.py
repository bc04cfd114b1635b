"""Damages a sample in ways that often leave its syntax whole, and so reach the checks behind it."""

import re

# fmt: off
WORDS = [word.encode() for word in (
    "", "0", "1", "-1", "2", "0.5", "1,5", "1.000", "1e9", "1e400", "1e-400", "16777216",
    str(2**31), str(2**63), "9" * 400, "9" * 5000, "nan", "NaN", "inf", ".inf", ".nan", "-Infinity",
    "null", "None", "true", "no", "all", '""', '"a"', '"\\ud800"', '"\\u0000"', "[]", "{}", "[[]]",
    "[1]", "[-1]", '["a"]', "[null]", '{"a": 1}', "&a ", "*a", "<<", "!!int ", "re:", "%FF",
    "\N{SUPERSCRIPT TWO}", "\N{ARABIC-INDIC DIGIT THREE}", "\N{LATIN SMALL LETTER SHARP S}",
    "\N{NO-BREAK SPACE}", "\N{RIGHT-TO-LEFT OVERRIDE}", "\ufeff", "\x1b[2J", "\0\0\0\0",
    *" \t\r\n\"'\\,;:.#@*=-+_/|([{}])",
)] + [b"\xff", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f"]
# fmt: on
_TOKEN = re.compile(rb'"[^"\n]*"|\[[^][\n]*\]|-?[0-9][0-9.]*|\w+|\s+|.', re.DOTALL)
_PUNCTUATION = b" \t\n,:{}"


def damaged(content, chance):
    """Make one change, drawn from the `random.Random` that is given."""
    kind = chance.randrange(10)
    if kind == 0:
        return content[: chance.randint(0, len(content))]
    if kind == 1:
        lines = content.split(b"\n")
        at = chance.randrange(len(lines))
        lines[at : at + 1] = chance.choice([[], [lines[at], chance.choice(lines)]])
        return b"\n".join(lines)
    if kind == 2 or b"\0" in content:  # In place, as binary formats have offsets.
        at, word = chance.randint(0, len(content)), chance.choice(WORDS)[:8]
        return content[:at] + word + content[at + len(word) :]
    tokens = _TOKEN.findall(content) or [b""]
    values = [n for n, token in enumerate(tokens) if token.strip(_PUNCTUATION)] or [0]
    at, word = chance.choice(values), chance.choice(tokens if kind < 5 else WORDS)
    tokens[at] = tokens[at][:1] + word + tokens[at][1:] if kind == 9 else word
    return b"".join(tokens)
