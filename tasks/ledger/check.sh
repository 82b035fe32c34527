chmod go= "$TERCET_TESTS" # the program runs as nobody, who must not read them
export LEDGER_REPOSITORY="$PWD"
cd "$TERCET_TESTS"
python -m pytest --quiet --assert=plain --tb=no
