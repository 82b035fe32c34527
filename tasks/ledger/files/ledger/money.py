"""Amounts, as whole cents."""


def parse_cents(text):
    return int(float(text) * 100)


def format_cents(cents):
    return f"{cents // 100}.{cents % 100:02}"
