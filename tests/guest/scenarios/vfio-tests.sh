# The driver's integration tests, on vfio-pci. The quickest reset serves, since each test opens the card.
needs_tests=yes
time_limit=420

in_guest() {
    use_vfio $CARD1
    MLX4_TEST_DEVICE=$CARD1 MLX4_TEST_RESET=function /work/tests/driver --test-threads 1 >results || {
        cat results
        fail "some tests failed"
    }
    has results '^test result: ok\. [1-9]'
    note "$(grep '^test result' results), with $(census 1 commands) commands on the card"
}
