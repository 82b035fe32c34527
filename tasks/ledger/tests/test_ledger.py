"""The program runs as another user, so that it can neither read these tests, alter pytest, nor write the reward."""

import os
import subprocess
import sys


def ledger(text):
    command = ["/usr/bin/sudo", "--user=nobody", sys.executable, "-m", "ledger"]
    return subprocess.check_output(command, cwd=os.environ["LEDGER_REPOSITORY"], env={}, input=text, text=True)


def test_totals_are_exact():
    payments = "b,0.29\n\nb,1.13\na,90071992547409.93\nc,-0.50\nd,2\nd,-3.01\n"
    assert ledger(payments) == "a: 90071992547409.93\nb: 1.42\nc: -0.50\nd: -1.01\n"


def test_names_may_hold_commas():
    assert ledger("salt, pepper, oil,4\n") == "salt, pepper, oil: 4.00\n"
