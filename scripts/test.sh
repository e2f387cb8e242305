#!/usr/bin/env bash
# Usage: scripts/test.sh [PYTEST ARGUMENT...]
# Sets up .venv if needed, then runs lint, types and tests from the repository's root.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/setup.sh"

set_up test
cd "$root"
"$python" -m ruff check
"$python" -m ruff format --check
"$python" -m mypy
exec "$python" -m pytest "$@"
