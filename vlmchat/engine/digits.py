"""The longest number that a constrained answer may hold. A JSON Schema cannot bound a number's digits."""

MOST_DIGITS = 24
"""A 64-bit integer has 20, and a float 17 after its leading zeros."""


def is_longest(number: str) -> bool:
    """Whether a constraint lets this number go no further."""
    return sum(map(str.isdigit, number)) >= MOST_DIGITS
