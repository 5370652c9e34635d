//! What a release has promised: its flags, its JSON keys, and that its files open.
//!
//! A fixture is never changed. A new version of a format adds one.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::host::Host;
use crate::lab::{Lab, assert_has, assert_is_current, fixture, run};

const MODEL: &str = "-d model:clock=virtual";

fn help(command: &str) -> String {
    let text = run(&format!("{command} --help")).output();
    let listed =
        text.lines().skip_while(|&line| line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let names = listed.filter_map(|line| line.split_whitespace().next()).filter(|&name| name != "help");
    let below: String = names.map(|name| help(&format!("{command} {name}"))).collect();
    let lines: String = text.lines().map(|line| format!("{}\n", line.trim_end())).collect();
    format!("$ mlx4ctl{command} --help\n{lines}\n{below}")
}

#[test]
fn the_help_is_as_kept() {
    assert_is_current("api/mlx4ctl-help.txt", &help(""));
}

/// The path of each value, with its type. Which fields a decoded context has depends on its contents.
fn keys(path: &str, value: &Value) -> BTreeSet<String> {
    let leaf = |kind| BTreeSet::from([format!("{path}: {kind}")]);
    match value {
        Value::Object(_) if path.ends_with(".fields") => leaf("object"),
        Value::Object(map) => {
            map.iter().flat_map(|(key, value)| keys(&format!("{path}.{key}"), value)).collect()
        }
        Value::Array(items) => items.iter().flat_map(|item| keys(&format!("{path}[]"), item)).collect(),
        Value::String(_) => leaf("string"),
        Value::Number(_) => leaf("number"),
        Value::Bool(_) => leaf("boolean"),
        Value::Null => BTreeSet::new(),
    }
}

fn keys_of_text(name: &str, text: &str) -> BTreeSet<String> {
    serde_json::Deserializer::from_str(text)
        .into_iter()
        .flat_map(|value| keys(name, &value.unwrap()))
        .collect()
}

#[test]
fn the_printed_keys_are_as_kept() {
    let commands = [
        format!("xrc {MODEL} --messages 9"),
        format!("info {MODEL},link=eth"),
        format!("info {MODEL}"),
        format!("boot {MODEL}"),
        format!("decode cqe {}", "01".repeat(32)),
        "list ROOT".into(),
        "doctor ROOT".into(),
    ];
    let host = Host::new("vfio-pci");
    let keys = commands.iter().flat_map(|command| {
        keys_of_text(command.split(' ').next().unwrap(), &host.run(&format!("{command} --json")).output())
    });
    let lab = Lab::new();
    let _owner = crate::share::share(&lab, "s", "-d model");
    let _client = mlx4_vfio::Device::open(&format!("shared:{}", lab.path("s").display())).unwrap();
    let keys = keys.chain(keys_of_text("status", &lab.run("status --socket s --json").output()));
    let lines: BTreeSet<_> = keys.map(|key| key + "\n").collect();
    assert_is_current("api/mlx4ctl-json.txt", &lines.into_iter().collect::<String>());
}

#[test]
fn todays_files_have_every_key_of_the_released_ones() {
    for (name, command) in [
        ("trace-1.jsonl", "xrc --senders 1 --srqs 1 --messages 1 --trace"),
        ("bandwidth-1.json", "bench send_bw --loopback -c UD -a -n 9 --out_json_file"),
        ("latency-1.json", "bench send_lat --loopback -c XRC -n 50 --out_json_file"),
        ("scale-1.json", "scale --peers 1,2 --receivers 2 --messages 50 --out_json_file"),
        ("dump-1.json", "dump"),
        ("selftest-1.json", "selftest --report"),
    ] {
        let lab = Lab::new();
        assert_eq!(lab.run(&format!("{command} file {MODEL}")).status, Some(0), "{command}");
        let (released, today) = (keys_of_text("", &fixture(name)), keys_of_text("", &lab.read("file")));
        // Not every host tells it.
        let is_the_hosts = |key: &&String| key.starts_with(".cpu:");
        let lost: Vec<_> = released.difference(&today).filter(|key| !is_the_hosts(key)).collect();
        assert!(lost.is_empty() && released.len() > 8, "{name} has lost {lost:?}");
    }
}

#[test]
fn a_released_trace_opens_whole() {
    let (lab, text) = (Lab::new(), fixture("trace-1.jsonl"));
    lab.write("trace", &text);
    let shown = lab.run("trace show trace").output();
    let records = shown.lines().filter(|line| !line.starts_with(&" ".repeat(16))).count();
    assert_eq!(records, text.lines().count() - 1);
    assert!(!shown.contains("does not know"));
    let commands = text.matches(r#""event":"command""#).count();
    assert_has(&lab.run("trace check trace").output(), &[&format!("{commands} commands ran")]);
}

#[test]
fn released_results_open_whole() {
    for (name, list, columns) in [
        ("bandwidth-1.json", "sweep", ["MsgSize", "n_iterations"]),
        ("latency-1.json", "sweep", ["MsgSize", "n_iterations"]),
        ("scale-1.json", "points", ["qps", "cqs"]),
    ] {
        let (lab, text) = (Lab::new(), fixture(name));
        lab.write(name, &text);
        let document: Value = serde_json::from_str(&text).unwrap();
        let shown = lab.run(&format!("report {name}")).output();
        assert_has(&shown, &["not a card", ".svg"]);
        for row in document[list].as_array().unwrap() {
            assert_has(&shown, &[&format!(" {} {} ", row[columns[0]], row[columns[1]])]);
        }
    }
}

#[test]
fn the_contexts_in_a_released_dump_decode() {
    let dump: Value = serde_json::from_str(&fixture("dump-1.json")).unwrap();
    let eq =
        dump["card"]["records"].as_array().unwrap().iter().find(|record| record["kind"] == "eq").unwrap();
    let shown = run(&format!("decode eq {}", eq["bytes"].as_str().unwrap())).output();
    for (name, value) in eq["fields"].as_object().unwrap() {
        assert_has(&shown, &[&format!("{name} = {}", value.as_str().unwrap())]);
    }
}
