import sys

from .money import format_cents
from .totals import totals

for account, cents in sorted(totals(sys.stdin).items()):
    print(f"{account}: {format_cents(cents)}")
