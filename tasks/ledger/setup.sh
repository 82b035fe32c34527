python -c 'import pytest' 2>/dev/null || pip install --quiet pytest
