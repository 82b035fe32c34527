export LEDGER_REPOSITORY="$PWD"
cd "$TERCET_TESTS"
python -m pytest --quiet --assert=plain --tb=no
