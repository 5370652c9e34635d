# A driver with other habits than Linux's or ours: iPXE's boots both cards, and sends on a port.
# Debian's build does not wait for a late reset to begin, which is iPXE's issue 1751.
model_options=manager=on,soft-reset=prompt needs_traces=yes time_limit=90
ipxe_script='#!ipxe
ifopen net0 || reboot
sleep 2
ifstat net0
ifclose net0
echo scenario ended with status 0
reboot'

on_host() {
    mlx4ctl trace check 0.jsonl
    grep -q '"name":"INIT_HCA"' 0.jsonl
    grep -q '"event":"completion"' 0.jsonl
}
