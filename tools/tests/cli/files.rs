//! No command loses what an earlier one wrote.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};

use crate::lab::{Lab, assert_has, fixture};

const MODEL: &str = "-d model:clock=virtual";
const BENCH: &str = "bench send_lat --loopback -n 5";
const SCALE: &str = "scale --peers 1 --receivers 1 --messages 1";

fn names(lab: &Lab, directory: &str) -> Vec<String> {
    let entries = fs::read_dir(lab.path(directory)).unwrap();
    let mut names: Vec<_> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_named_file_is_replaced_only_by_something() {
    let earlier = "earlier\n".repeat(200_000);
    for command in [
        "info --trace old",
        "boot --trace old",
        "selftest --report old",
        "dump old",
        &format!("{BENCH} --out_json_file old"),
        &format!("{SCALE} --out_json_file old"),
    ] {
        let lab = Lab::new();
        lab.write("kept", &earlier);
        fs::set_permissions(lab.path("kept"), Permissions::from_mode(0o640)).unwrap();
        symlink("kept", lab.path("old")).unwrap();
        assert_eq!(lab.run(&format!("{command} -d unix:nowhere")).status, Some(1), "{command}");
        assert!(lab.read("old") == earlier, "{command}");

        lab.run(&format!("{command} {MODEL}")).output();
        let text = lab.read("kept");
        assert!(
            text.starts_with('{') && text.contains("\"format\"") && !text.contains("earlier\n"),
            "{command}"
        );
        assert_eq!(fs::metadata(lab.path("kept")).unwrap().permissions().mode() & 0o777, 0o640);
        assert_eq!(names(&lab, "."), ["kept", "old"]);
    }
}

#[test]
fn a_server_keeps_earlier_traces_and_captures_until_it_has_its_own() {
    let (lab, flags) = (Lab::new(), "--trace one --trace two --pcap packets");
    ["one", "two", "packets"].iter().for_each(|name| lab.write(name, "earlier"));
    lab.run(&format!("model serve --socket no/a --socket no/b {flags}")).assert_fails(1, "cannot listen");
    lab.run(&format!("xrc {MODEL},fail=RUN_FW --pcap packets")).assert_fails(1, "RUN_FW");
    assert_eq!(["one", "two", "packets"].map(|name| lab.read(name)), ["earlier"; 3]);

    lab.with_cards(flags, || drop(lab.run("boot -d unix:a").output()));
    assert_has(&lab.run("trace show one").output(), &["INIT_HCA"]);
    assert_eq!(lab.read("two"), "earlier");

    lab.run(&format!("xrc {MODEL} --messages 1 --pcap packets")).output();
    let capture = fs::read(lab.path("packets")).unwrap();
    assert!(capture.len() > 100 && !capture.starts_with(b"earlier"));
}

#[test]
fn a_default_name_stays_and_the_earlier_file_moves_aside() {
    for (command, directory, stem, extension) in [
        (format!("selftest {MODEL}"), ".", "mlx4-selftest", "json"),
        (format!("{BENCH} -a -c UD {MODEL} --out_json"), ".", "perftest_out", "json"),
        (format!("{SCALE} {MODEL} --out_json"), ".", "perftest_out", "json"),
        ("report results".into(), "mlx4-plots", "bandwidth", "svg"),
        ("report results -o plots".into(), "plots", "bandwidth", "svg"),
        ("man pages".into(), "pages", "mlx4ctl", "1"),
    ] {
        let (lab, name) = (Lab::new(), |number: &str| format!("{directory}/{stem}{number}.{extension}"));
        fs::create_dir_all(lab.path(directory)).unwrap();
        lab.write("results", fixture("bandwidth-1.json"));
        lab.write(&name(""), "second");
        lab.write(&name(".1"), "first");
        lab.run(&command).output();
        assert_eq!([".1", ".2"].map(|number| lab.read(&name(number))), ["first", "second"], "{command}");
        assert!(lab.read(&name("")).len() > 100 && !lab.path(&name(".3")).exists(), "{command}");
    }
}

#[test]
fn nothing_moves_aside_for_nothing() {
    let lab = Lab::new();
    for (command, name) in
        [("selftest", "mlx4-selftest.json"), (&format!("{BENCH} --out_json"), "perftest_out.json")]
    {
        lab.write(name, "earlier");
        assert_eq!(lab.run(&format!("{command} -d unix:nowhere")).status, Some(1));
        assert_eq!(lab.read(name), "earlier");
    }
    assert_eq!(names(&lab, ".").len(), 2);

    let mut installs = [(); 2].map(|()| (lab.run("man pages").output(), names(&lab, "pages"))).into_iter();
    assert_eq!(installs.next(), installs.next());
}
