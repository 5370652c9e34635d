# The driver's integration tests, on vfio-pci. Each opens the card and so mostly waits: they use the
# quickest reset, and each card takes half of them.
needs_tests=yes
time_limit=600

# passes CARD TEST...
passes() {
    local card="$1"
    shift
    MLX4_TEST_DEVICE=$card /share/tests/driver --test-threads 1 --exact "$@" >"$card" 2>&1 || true
    has "$card" "^test result: ok\. $# passed"
}

# halves LIST: runs the tests that a file names.
halves() {
    passes $CARD0 $(sed -n 'p;n' "$1") &
    passes $CARD1 $(sed -n 'n;p' "$1")
    wait $!
}

in_guest() {
    use_vfio $CARD0 $CARD1
    # These modules always have the model, which the host has run.
    /share/tests/driver --list | grep -Ev '^(faults|field_reports|management|properties|roce|sharing|soak|sweep)::' |
        sed -n 's/: test$//p' >all
    export MLX4_TEST_RESET=function
    halves all
    [ "$(census 1 commands)" -gt 1000 ] || fail "the tests did not use the card"
    note "$(wc -l <all) tests passed"

    # A few stand for the rest with each other way of opening.
    grep -E 'routed_by_srqn|an_armed_cq_fires' all >few
    [ "$(wc -l <few)" = 2 ] || fail "the tests have been renamed"
    MLX4_TEST_LIKE_LINUX=1 halves few
    MLX4_TEST_RESET=soft halves few
    MLX4_TEST_RESET=reopen halves few
}
