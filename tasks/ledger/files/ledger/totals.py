from .money import parse_cents


def totals(lines):
    sums = {}
    for line in lines:
        if line.strip():
            account, amount = line.split(",")
            sums[account] = sums.get(account, 0) + parse_cents(amount)
    return sums
