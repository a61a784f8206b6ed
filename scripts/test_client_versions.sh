#!/usr/bin/env bash
# Runs the client's tests on the oldest and the newest grpcio, protobuf and numpy that
# pyproject.toml allows, each against the server in .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
uv=.venv/bin/uv
export BATCHWIRE_CLIENT_ONLY=1 BATCHWIRE_TEST_SERVER_PYTHON="$PWD/.venv/bin/python"

test_on() {
    local environment=.envs/$1 python=$2 resolution=$3
    $uv venv --quiet --clear --python "$python" "$environment"
    $uv pip install --quiet --python "$environment" --resolution "$resolution" --editable .
    $uv pip install --quiet --python "$environment" --group client-tests
    "$environment/bin/python" --version
    $uv pip freeze --quiet --python "$environment" | grep -E '^(grpcio|protobuf|numpy)=='
    "$environment/bin/pytest" -q -n 2 --dist loadfile tests/client
}

test_on oldest 3.10 lowest-direct
test_on newest "${NEWEST_PYTHON:-3.13}" highest
