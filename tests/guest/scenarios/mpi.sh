# One job of Debian 12's Open MPI over XRC, with two ranks on Linux's driver and two on ours.
time_limit=400

in_guest() {
    mixed_ipoib
    hostname launcher
    # Each rank has a made-up host, whose name says which card's network namespace it is in.
    cat >agent <<'AGENT'
#!/bin/sh
host=$1
shift
case $host in ours*) enter='/usr/bin/ip netns exec ours' ;; esac
export LD_LIBRARY_PATH=/tmp
exec $enter /usr/bin/unshare -u sh -c "hostname $host; $*"
AGENT
    chmod +x agent
    # libfabric needs this link, which dpkg would have made.
    ln -s /usr/lib/libpsm1/libpsm_infinipath.so.1.* libpsm_infinipath.so.1
    # Without made-up hosts, Open MPI would deal libfabric's two domains out to Linux's ranks.
    FI_OFI_RXM_USE_SRX=1 FI_VERBS_PREFER_XRC=1 timeout 240 orterun --allow-run-as-root --bind-to core \
        --mca plm_rsh_agent /tmp/agent --mca plm_rsh_no_tree_spawn 1 --mca oob_tcp_if_include ib0 --mca mpi_yield_when_idle 1 \
        --mca pml cm --mca mtl ofi --mca btl self --mca mtl_ofi_provider_include 'verbs;ofi_rxm' --tag-output \
        -host linux0,linux1 -np 2 env LD_PRELOAD=/share/bin/mpi_count.so mpi_alltoall : \
        -host ours0,ours1 -np 2 mlx4ctl run --only-xrc -- sh -c 'LD_PRELOAD=/share/bin/mpi_count.so:$LD_PRELOAD exec mpi_alltoall' \
        >job 2>&1 || { cat job; fail 'the job'; }
    has job '4 ranks have every byte' ",[01]\].*another process's target: [1-9]" ",[23]\].*another process's target: [1-9]"
    note "$(grep -c 'target: [1-9]' job) of 4 ranks received through another process's target"
    kill $owner
    wait $owner
}
