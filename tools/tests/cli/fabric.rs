//! RoCE, and the commands that need a subnet manager. An interface is made only in the guest.

use crate::lab::*;

const ETHERNET: &str = "-d model:link=eth";

#[test]
fn xrc_runs_on_each_kind_of_gid() {
    for (flags, version, vlan) in
        [("", 1, None), ("-x 1", 2, None), ("--address 10.0.0.1 --vlan 7 -x 3", 2, Some(7))]
    {
        let report = json(&format!("xrc {ETHERNET},clock=virtual --messages 50 --size 3000 {flags}"));
        assert_eq!(
            (&report["received"], &report["roce_version"], report["vlan"].as_u64()),
            (&50.into(), &version.into(), vlan)
        );
    }
    let out = run(&format!("bench send_bw -c UD -s 1024 -n 20 --loopback {ETHERNET} -x 1")).output();
    assert_has(&out, &["MAC 00:02:c9:c0:de:01, GID fe80::202:c9ff:fec0:de01, RoCE v2, MTU 1024"]);
}

#[test]
fn port_types_are_chosen_for_both_ports_or_for_each() {
    let layers = |flags| {
        let info = json(&format!("info -d model:clock=virtual,port1=vpi,port2=vpi --wait 0 {flags}"));
        [0, 1].map(|index| info["ports"][index]["link_layer"].as_str().unwrap()[..1].to_owned()).concat()
    };
    assert_eq!(["", "--port-type eth", "--port-type auto,ETH"].map(layers), ["II", "EE", "IE"]);
}

#[test]
fn flags_of_the_other_link_are_refused() {
    for (arguments, status, text) in [
        ("xrc -d model:clock=virtual --vlan 7", 1, "are for Ethernet"),
        ("xrc -d model:clock=virtual --port-type eth", 1, "this card has no Ethernet port"),
        ("xrc -d model --port-type ib,ib,ib", 2, "one value or two"),
        ("xrc -d model:link=eth --lid 3", 1, "--lid is for InfiniBand"),
        ("xrc -d model:link=eth,card=cx3 -x 1", 1, "no GID at index 1"),
        ("xrc --peer-mac 1:2:3", 2, "six pairs"),
        ("ipoib --name ib0 -d model:link=eth", 1, "port 1 is Ethernet"),
        ("ipoib --name ib0 -d model --wait 0", 1, "a subnet manager, such as opensm"),
        ("ipoib --name a/b -d model:manager=on", 1, "cannot name an interface"),
        ("ipoib --name ib0 -d model:manager=on --pkey 5", 1, "not in partition 0x8005"),
        ("ipoib --name ib0 --child 0x8000", 2, "a P_Key is hexadecimal"),
        ("path -d model:manager=on fe80::1", 1, "knows of no such thing"),
    ] {
        assert_refused(arguments, status, text);
    }
}

#[test]
fn a_path_is_shown_under_saquerys_names() {
    assert_has(
        &run("path -d model:manager=on").output(),
        &["a software model", "dgid: fe80::2:c903:c0:de01", "mtu: 2048"],
    );
    let path = json("path -d model:manager=on");
    assert_eq!((&path["dlid"], &path["pkey"]), (&0x11.into(), &"0xffff".into()));
}
