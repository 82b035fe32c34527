sed -i 's/int(float(text) \* 100)/int(Decimal(text) * 100)/; s/^"""Amounts.*/&\n\nfrom decimal import Decimal/' ledger/money.py
sed -i 's/f"{cents \/\/ 100}.{cents % 100:02}"/"-" * (cents < 0) + f"{abs(cents) \/\/ 100}.{abs(cents) % 100:02}"/' ledger/money.py
sed -i 's/line.split(",")/line.rsplit(",", 1)/' ledger/totals.py
