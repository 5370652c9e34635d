//! `mlx4ctl scale`, and `mlx4ctl report` on what it, `bench` and perftest save.

use crate::lab::{Lab, assert_has, assert_refused, json, run};

const MODEL: &str = "-d model:clock=virtual";

#[test]
fn rc_grows_with_the_square_of_the_receivers_and_xrc_does_not() {
    let document = json(&format!("scale {MODEL} --peers 3 --receivers 1,5 --messages 100 --rx-depth 7"));
    let points = document["points"].as_array().unwrap();
    let column = |key: &str| points.iter().map(|point| point[key].as_u64().unwrap()).collect::<Vec<_>>();
    assert_eq!(column("qps"), [3, 6, 75, 30]);
    assert_eq!(column("srqs"), [1, 1, 5, 5]);
    assert_eq!(column("messages"), [102, 102, 150, 150]);
    // A QP has 897 bytes of contexts, and an SRQ or a CQ 192.
    assert_eq!(column("context_bytes")[2], 75 * 897 + 15 * 192);
    assert!(column("ring_bytes")[2] > 75 * 4096 && column("ring_bytes")[3] < 75 * 4096, "{document:#}");

    let out = run(&format!("scale {MODEL} --peers 2 --receivers 2 --messages 9")).output();
    assert!(out.lines().next().unwrap().contains("not a card"), "{out}");
    assert_has(&out, &["2 2 RC 8 4 ", "2 2 XRC 8 5 ", "not a card's"]);
}

#[test]
fn deep_queues_are_spread_over_several_cqs() {
    let document = json(&format!("scale {MODEL} --peers 257 --receivers 1 --tx-depth 8192 --messages 1"));
    assert_eq!([&document["points"][0]["cqs"], &document["points"][0]["qps"]], [3, 257]);
}

#[test]
fn a_cluster_that_cannot_be_made_is_refused() {
    assert_refused(&format!("scale {MODEL} --peers 0"), 2, "--peers");
    assert_refused(&format!("scale {MODEL} --peers 1000000 --receivers 1000"), 1, "lower --peers");
}

/// As perftest writes it. Its older versions leave out the quotation marks.
fn perftest(size: u32, average: f64, mpps: f64) -> String {
    format!(
        "{{\n\"test_info\": {{\n\"test\": \"RDMA_Write_BW_Test\",\n\"Device\": \"mlx4_0\",\n\
         \"Connection_type\": \"RC\"\n}},\n\"results\": {{\n\"MsgSize\": {size},\n\"n_iterations\": 5000,\n\
         \"BW_peak\": 0.00,\n\"BW_average\": {average:.2},\n\"MsgRate\": {mpps:.6}\n}}\n}}\n"
    )
}

#[test]
fn perftests_files_make_one_run_each_and_compare_across_units() {
    let lab = Lab::new();
    lab.write("small.json", perftest(1000, 953.67, 1.0));
    lab.write("large.json", perftest(4000, 3814.70, 1.0).replace('"', "").replace('\n', "\r\n"));
    lab.write("other.json", format!("\u{feff}{}", perftest(4000, 16.0, 0.5)));
    let out = lab.run("report small.json large.json other.json").output();
    assert_has(
        &out,
        &["small: RDMA Write BW Test over RC (perftest on mlx4_0)", "1000 5000 953.67 1.000000 4000 5000"],
    );
    assert_has(&out, &["Average, Gb/sec", "other against small", "4000 32.0000 16.0000 0.50"]);
    assert_has(&lab.read("mlx4-plots/comparison.svg"), &["other / small"]);
}

#[test]
fn our_results_give_every_plot_and_each_says_what_it_ran_on() {
    let lab = Lab::new();
    for (name, command) in [
        ("bw", "bench send_bw --loopback -c UD -a -n 9"),
        ("rc", "bench send_lat --loopback -n 50"),
        ("xrc", "bench send_lat --loopback -n 50 -c XRC"),
        ("scale", "scale --peers 1,2 --receivers 2 --messages 50"),
    ] {
        lab.run(&format!("{command} {MODEL} --out_json_file {name}.json")).output();
    }
    let out = lab.run("report bw.json rc.json xrc.json scale.json -o plots").output();
    assert_has(
        &out,
        &["Send BW Test over UD", "Typical latency, µs: xrc against rc", "2 2 XRC 8", "not a card's"],
    );
    for (plot, text) in [
        ("bandwidth", "2 KiB"),
        ("latency", "Typical latency"),
        ("distribution", "xrc, 2 B"),
        ("comparison", "xrc / rc"),
        ("scaling", "XRC, 2 per host"),
    ] {
        assert_has(
            &lab.read(&format!("plots/{plot}.svg")),
            &["<svg", "<polyline", text, "a software model, not a card"],
        );
    }

    let whole = lab.read("rc.json");
    for (contents, text) in [
        (whole.replace("\"version\": 1", "\"version\": 2"), "version 2 of the format"),
        (whole[..whole.len() / 2].into(), "cut short"),
        (String::new(), "holds no results"),
        ("[1, 2]".into(), "holds no results"),
        (perftest(1, 1.0, 1.0).replace("MsgSize", "bw_avg"), "--output"),
    ] {
        lab.write("bad.json", contents);
        lab.run("report rc.json bad.json").assert_fails(1, text);
    }
    lab.run("report missing.json").assert_fails(1, "cannot read missing.json");
}
