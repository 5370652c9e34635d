//! `mlx4ctl report`, on results as people keep them.

use std::collections::BTreeSet;

use crate::lab::{Lab, Run, assert_has, fixture};

const MODEL: &str = "-d model:clock=virtual --loopback";
const SWEEP: &str = " #bytes #iterations    t_min[usec]    t_max[usec]  t_typical[usec]\n \
    2       1000          0.91           12.50       0.97\n 64      1000          0.95           13.25       1.02\n";
const BANNER: &str = "----------\n                    RDMA_Write BW Test\n Dual-port       : OFF\t\tDevice         : mlx4_0\n \
    Connection type : RC\t\tUsing SRQ      : OFF\n Mtu             : 2048[B]\n----------\n \
    local address: LID 0x01 QPN 0x0208 PSN 0x1\n----------\n \
    #bytes     #iterations    BW peak[MB/sec]    BW average[MB/sec]   MsgRate[Mpps]\n\
    Conflicting CPU frequency values detected: 1200.000000 != 3400.000000. CPU Frequency is not max.\n \
    1024       5000             1000.50            976.56\t\t   1.000000\n 2048       5000             2000.50            1953.12\t\t   1.000000\n----------\n";

fn saved(mtu: u32, size: u32, results: &str) -> String {
    let moderation = if size > 8192 { 1 } else { 100 };
    format!(
        "{{\n\"test_info\": {{\n\"test\": \"RDMA_Write_BW_Test\",\n\"Device\": \"mlx4_0\",\n\"CQ_Moderation\": {moderation},\n\"Mtu\": {mtu}\n}},\n\
         \"results\": {{\n\"MsgSize\": {size},\n\"n_iterations\": 5000,\n{results}\n}}\n}}\n"
    )
}

fn bandwidth(mtu: u32, size: u32, gigabits: f64) -> String {
    saved(
        mtu,
        size,
        &format!("\"BW_average\": {gigabits:.2},\n\"MsgRate\": {:.6}", gigabits * 125.0 / f64::from(size)),
    )
}

fn report(flags: &str, input: impl AsRef<[u8]>) -> Run {
    Lab::new().start(&format!("report - {flags}")).with_input(input)
}

#[test]
fn a_damaged_file_is_refused_with_its_cause_and_place() {
    let whole = bandwidth(2048, 65536, 50.57);
    let (loose, one_line) = (whole.replace('"', ""), whole.replace('\n', ""));
    for (text, cause) in [
        (&whole[..whole.find("\"MsgRate").unwrap()], "cut short"),
        (&whole[..whole.len() - 8], "cut short"),
        (&loose[..loose.find("MsgRate").unwrap()], "cut short"),
        (&(whole.clone() + &whole[..90]), "cut short"),
        (
            &format!("\n{},}}", &one_line[..one_line.len() - 1]),
            &*format!("syntax error at line 2, column {}: trailing comma", one_line.len() + 1),
        ),
        (&saved(2048, 65536, "\"BW_average\": 50.57"), "no MsgRate"),
        (&whole.replace("50.57", "500.00"), "do not tell whether"),
        (&SWEEP[..SWEEP.len() - 2], "line 3: the file ends in 1.0"),
        (&SWEEP[..SWEEP.len() - 9], "line 3: it has 4 figures under 5 headings"),
        (&SWEEP.replace("0.9", "0,9"), "line 2: \"0,91\" is not a number"),
        (SWEEP.split_once('\n').unwrap().1, "before any heading"),
    ] {
        report("--no-plots", text).assert_fails(1, cause);
    }
}

#[test]
fn printed_tables_give_every_size_however_they_were_kept() {
    let expected = report("--no-plots", SWEEP).output();
    assert_has(&expected, &["Min, µs Typical 2nd worst 2 1000 0.91 0.97 12.50 64 1000 0.95 1.02 13.25"]);
    let cells = |between: &str| {
        SWEEP
            .lines()
            .map(|line| line.split_whitespace().collect::<Vec<_>>().join(between) + "\r\n")
            .collect::<String>()
    };
    let prefixed = |prefix: &str| SWEEP.lines().map(|line| format!("{prefix}{line}\n")).collect::<String>();
    for text in [
        cells(","),
        cells(";"),
        cells(" | "),
        prefixed("> "),
        prefixed("node7: "),
        format!("$ ib_send_lat -a\n```\n{SWEEP}```"),
        SWEEP.trim_end().into(),
    ] {
        assert_eq!(report("--no-plots", &text).output(), expected, "{text}");
    }
    let out = report(
        "--no-plots",
        BANNER.to_owned() + &BANNER.replace("2048[B]", "4096[B]").replace("MB/sec", "Gb/sec"),
    )
    .output();
    assert_has(
        &out,
        &[
            "- #1: RDMA Write BW Test over RC (perftest on mlx4_0)",
            "Average, MiB/sec Mpps 1024 5000 1000.50 976.56",
        ],
    );
    assert_has(&out, &["differ in Mtu (4096 against 2048).", "2048 16.3840 1953.1200"]);

    let ours = Lab::new().run(&format!("bench send_lat {MODEL} -n 9 -H --repeat 2 --cpu_cycles")).output();
    assert_has(
        &report("--no-plots", ours).output(),
        &["Send Latency Test over RC (a software model, not a card)", "- #2"],
    );
}

#[test]
fn runs_are_joined_only_if_they_are_alike_and_none_is_dropped() {
    let lab = Lab::new();
    lab.write("a", bandwidth(1024, 4096, 25.0));
    lab.write("b", bandwidth(4096, 65536, 50.0));
    assert_has(
        &lab.run("report a b").output(),
        &["a: RDMA", "b: RDMA", "The runs differ in CQ_Moderation (1 against 100), Mtu (4096 against 1024)."],
    );
    assert_has(&lab.read("mlx4-plots/bandwidth.svg"), &["Mtu 1024", "Mtu 4096"]);

    for (name, size, gigabits) in
        [("4k-new", 4096, 30.0), ("4k-old", 4096, 20.0), ("64k-new", 65536, 50.0), ("64k-old", 65536, 40.0)]
    {
        lab.write(name, bandwidth(2048, size, gigabits));
    }
    let out = lab.run("report --no-plots 4k-new 4k-old 64k-new 64k-old").output();
    assert_has(
        &out,
        &["Joined from 4k-new, 64k-new", "4096 30.0000 20.0000 0.67 65536 50.0000 40.0000 0.80"],
    );

    let whole = bandwidth(2048, 4096, 20.0);
    let resaved = whole.replace("4096", "4096.0").replace("2048", "\"2048\", \"Link_type\": null");
    assert_eq!(report("--csv", resaved).output(), report("--csv", whole).output());

    let [first, second] = [20.0, 30.0].map(|gigabits| bandwidth(2048, 4096, gigabits));
    let merged = format!("{},{}", first.trim_end().trim_end_matches('}'), &second[1..]);
    for text in [
        first.clone() + &second,
        (first.clone() + &second).replace('"', ""),
        format!("[{first},{second}]"),
        merged,
    ] {
        assert_has(&report("--no-plots", &text).output(), &["4096 20.0000 30.0000 1.50"]);
    }
    let mixed = [fixture("latency-1.json"), SWEEP.into(), fixture("scale-1.json")].concat();
    assert_has(&report("--no-plots", mixed).output(), &["- #3: RC against XRC", "- #2 has no banner"]);

    for (name, flags) in [("small", "-s 64"), ("large", "-s 16K"), ("other", "-s 128 -S 2")] {
        lab.run(&format!("bench write_bw {MODEL} -n 150 {flags} --out_json_file {name}")).output();
    }
    assert_has(
        &lab.run("report --no-plots small large other").output(),
        &["Joined from small, large ", "differ in service_level (2 against 0)"],
    );
}

#[test]
fn cycles_are_never_taken_for_microseconds() {
    let (lab, text) = (Lab::new(), saved(2048, 2, "\"t_min\": 2400.00,\n\"t_typical\": 3000.00"));
    lab.write("theirs", text);
    lab.write("ours", fixture("latency-1.json"));
    let out = lab.run("report --cycles ours theirs").output();
    assert_has(&out, &["Min, cycles Typical 2 5000 2400.00 3000.00", "Min, µs", "Cycles are not compared"]);
    assert!(!out.contains("against"), "{out}");
    assert_has(&lab.read("mlx4-plots/latency.svg"), &["Typical latency, cycles", "Typical latency, µs"]);
    assert_has(
        &lab.run("report -C --cpu-mhz 2000 ours theirs").output(),
        &["2 5000 1.20 1.50", "2 5.1429 1.5000 0.29"],
    );
}

#[test]
fn a_sheet_has_every_row_and_its_text_stays_text() {
    let lab = Lab::new();
    lab.write("=1+2.json", bandwidth(2048, 4096, 25.0).replace("mlx4_0", r#"@x,\"y\";=z"#));
    lab.write("007", SWEEP);
    lab.write("scale", fixture("scale-1.json"));
    let out = lab.run("report =1+2.json 007 scale --csv").output();
    let rows: Vec<std::collections::HashMap<String, String>> =
        csv::Reader::from_reader(out.as_bytes()).deserialize().map(Result::unwrap).collect();
    let column = |title: &str| rows.iter().map(|row| &*row[title]).take(4).collect::<Vec<_>>();
    assert_eq!(column("run"), ["'=1+2", "'007", "'007", "scale"]);
    assert_eq!(column("Device")[0], r#"'@x,"y"\u003b=z"#);
    assert_eq!([column("average_gbps"), column("t_typical")], [["25", "", "", ""], ["", "0.97", "1.02", ""]]);
    assert_eq!((rows.len(), column("model")[3], lab.path("mlx4-plots").exists()), (7, "true", false));
}

fn attribute<'a>(tag: &'a str, name: &str) -> &'a str {
    tag.split_once(&format!(" {name}=\"")).unwrap().1.split('"').next().unwrap()
}

#[test]
fn plots_can_be_read() {
    let lab = Lab::new();
    let rows =
        |figures: &str| (1..24).map(|log| format!(" {} 1000 {figures}\n", 1 << log)).collect::<String>();
    let bandwidths = format!("#bytes #iterations BW average[Gb/sec]\n{}", rows("9.00"));
    lab.write(
        "many",
        bandwidths.repeat(15) + &format!("#bytes #iterations t_typical[usec]\n{}", rows("1.50")).repeat(2),
    );
    lab.run("report many").output();
    let svg = lab.read("mlx4-plots/bandwidth.svg");
    let curves =
        svg.lines().filter(|tag| tag.starts_with("<polyline") && attribute(tag, "stroke-width") == "2");
    assert_eq!(BTreeSet::from_iter(curves.map(|tag| attribute(tag, "stroke"))).len(), 15);

    // Two panels share the width. A letter of this font takes up to 8 units.
    let svg = lab.read("mlx4-plots/comparison.svg");
    let lines: Vec<_> = svg.lines().collect();
    let marks: Vec<_> = lines
        .windows(2)
        .filter(|pair| pair[1].ends_with('B'))
        .map(|pair| (attribute(pair[0], "x").parse::<usize>().unwrap(), pair[1].len()))
        .collect();
    assert!(
        marks.len() >= 8 && marks.windows(2).all(|pair| pair[1].0 - pair[0].0 >= 4 * (pair[0].1 + pair[1].1)),
        "{marks:?}"
    );

    lab.write("one", fixture("latency-1.json"));
    assert_has(&lab.run("report one").output(), &["2nd worst Worst"]);
    assert_eq!(
        ["comparison.svg", "bandwidth.svg", "comparison.1.svg"]
            .map(|name| lab.path(&format!("mlx4-plots/{name}")).exists()),
        [false, false, true]
    );
}

#[test]
fn repeats_give_medians_and_ranges_everywhere() {
    let lab = Lab::new();
    let out =
        lab.run(&format!("bench send_bw {MODEL} -c UD -a -m 256 -n 9 --repeat 3 --out_json_file r")).output();
    assert_has(
        &out,
        &["median of 3 runs at 256 bytes: BW average", "so the largest size is the MTU, 256 bytes"],
    );
    let document: serde_json::Value = serde_json::from_str(&lab.read("r")).unwrap();
    assert_eq!(document["sweep"].as_array().unwrap().len(), 8);
    let row = &document["sweep"][7];
    let mut figures = [0, 1, 2].map(|nth| row["repeats"][nth]["BW_average"].as_f64().unwrap());
    figures.sort_by(f64::total_cmp);
    assert_eq!([&row["range"][0], &document["results"]["BW_average"], &row["range"][1]], figures);
    assert_has(&lab.run("report r").output(), &["Runs Lowest Highest"]);
    let svg = lab.read("mlx4-plots/bandwidth.svg");
    let is_bar = |tag: &&str| {
        tag.starts_with("<polyline")
            && attribute(tag, "stroke-width") == "1"
            && attribute(tag, "stroke") != "#000000"
    };
    assert_eq!(svg.lines().filter(is_bar).count(), 8);
}

/// By the shell's account of CPU time, since other tests share the clock.
#[test]
fn ten_times_the_rows_or_the_runs_cost_about_ten_times_as_much() {
    let lab = Lab::new();
    let cost = |text: String| {
        lab.write("big", text);
        let mut shell = std::process::Command::new("sh");
        let out = lab
            .spawn(shell.args(["-c", "\"$0\" report big >/dev/null && times", crate::lab::PROGRAM]), "")
            .finish()
            .output();
        let (minutes, seconds) = out
            .lines()
            .last()
            .unwrap()
            .split(' ')
            .next()
            .unwrap()
            .trim_end_matches('s')
            .split_once('m')
            .unwrap();
        (60.0 * minutes.parse::<f64>().unwrap() + seconds.parse::<f64>().unwrap()).max(0.02)
    };
    let shapes: [fn(u32) -> String; 3] = [
        |count| {
            format!(
                "#bytes #iterations t_avg[usec]\n{}",
                (1..=3 * count).map(|size| format!("{size} 5 1.00\n")).collect::<String>()
            )
            .repeat(2)
        },
        |count| (1..=2 * count).map(|size| bandwidth(2048, size, 1.0)).collect(),
        |count| bandwidth(2048, 8, 1.0).repeat(count as usize / 2),
    ];
    for (nth, shape) in shapes.into_iter().enumerate() {
        let [small, large] = [400, 4000].map(|count| cost(shape(count)));
        assert!(large < 20.0 * small, "shape {nth}: {small} s, and then {large} s");
    }
}
