# The scenario `run`, with perftest on every transport.
# shellcheck source=/dev/null
. "${here:-/share}/scenarios/run.sh"
connections='RC UC UD XRC'
time_limit=1200
