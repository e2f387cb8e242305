#!/usr/bin/env bash
# Usage: scripts/launch.sh [MODEL...] [FLAG...]
# Sets up .venv if needed, then runs `headrace serve` in the current directory.
set -euo pipefail
source "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/setup.sh"

set_up
exec "$python" -P -m headrace serve "$@"
