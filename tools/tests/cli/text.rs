//! Users' text stays text, on a terminal, in a plot and in a suggested command.

use std::process::Command;

use crate::lab::{Lab, PROGRAM, Run, assert_has, fixture};

fn run_with(lab: &Lab, arguments: &[&str]) -> Run {
    lab.spawn(Command::new(PROGRAM).args(arguments), "").finish()
}

#[track_caller]
fn assert_is_plain(text: &str) {
    assert!(
        !text.contains(|letter: char| letter.is_control() && letter != '\n' || letter == '\u{ffff}'),
        "{text:?}"
    );
}

#[test]
fn control_characters_in_results_are_shown_as_escapes() {
    let (lab, name) = (Lab::new(), "a\u{1}\n<b>&\u{ffff}.json");
    lab.write(name, fixture("bandwidth-1.json").replace("\"plain\"", r#""\u001b[2J\n""#));
    lab.write("scale.json", fixture("scale-1.json").replace("\"XRC\"", r#""X\u0007\u009b""#));
    let out = run_with(&lab, &["report", name, "scale.json"]).output();
    let [bandwidth, scaling] =
        ["bandwidth", "scaling"].map(|plot| lab.read(&format!("mlx4-plots/{plot}.svg")));
    [&out, &bandwidth, &scaling].iter().for_each(|text| assert_is_plain(text));
    assert_has(&out, &[r"a\u0001\u000a<b>&\uffff: ", r"\u001b[2J\u000a doorbells", r"X\u0007\u009b"]);
    assert_has(&bandwidth, &[r"a\u0001\u000a&lt;b&gt;&amp;\uffff"]);
}

#[test]
fn so_are_those_in_errors_and_traces() {
    let lab = Lab::new();
    let err = run_with(&lab, &["report", "\u{1b}[2J"]).err;
    assert_has(&err, &[r"cannot read \u001b[2J"]);
    lab.write(
        "trace",
        fixture("trace-1.jsonl") + "{\"us\":1,\"event\":\"stage\",\"stage\":\"\\u001b[2J\"}\n",
    );
    assert_has(&lab.run("trace show trace").output(), &[r"\u001b[2J"]);
}

#[test]
fn a_suggested_command_has_the_path_as_one_word() {
    let path = "my card; $(it's).sock";
    let err = run_with(&Lab::new(), &["info", "-d", &format!("unix:{path}")]).err;
    let words = shlex::split(err.split('`').nth(1).unwrap()).unwrap();
    assert_eq!(words, ["mlx4ctl", "model", "serve", "--socket", path]);
}
