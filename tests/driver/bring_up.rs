//! Opening and closing, when all goes well and when it does not.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use mlx4_vfio::*;

use crate::host::{Host, Interrupts};
use crate::rig::{Rig, assert_fails, stepped};

#[track_caller]
pub fn assert_left_clean(locator: &Locator) {
    let card = locator.model().unwrap();
    assert!(card.violations().is_empty(), "{:#?}", card.violations());
    assert_eq!(card.census().dma_bytes, 0);
}

/// The commands of one opening and closing.
pub fn commands() -> Vec<&'static str> {
    let names = Arc::new(Mutex::new(Vec::new()));
    let seen = names.clone();
    let options = OpenOptions::new().trace(move |event| {
        if let trace::Event::Command { name, .. } = event {
            seen.lock().unwrap().push(*name);
        }
    });
    options.open(&stepped("")).unwrap().close().unwrap();
    names.lock().unwrap().clone()
}

#[test]
fn the_default_profile_pins_at_most_24_mib() {
    let rig = Rig::with(OpenOptions::new());
    assert!(rig.device().usage().pinned_bytes <= 24 << 20, "{:?}", rig.device().usage());
    for card in ["cx2", "cx3", "cx3pro"] {
        let rig = Rig::model(&format!("card={card}"));
        assert_eq!(rig.card().census().dma_bytes, rig.device().usage().pinned_bytes);
        assert!(rig.card().census().dma_bytes <= 24 << 20);
    }
}

#[test]
fn a_device_describes_itself() {
    let rig = Rig::model("");
    let (identity, caps) = (rig.device().identity(), rig.device().capabilities());
    assert_eq!(
        (identity.device_id, identity.vendor_oui, identity.firmware.to_string()),
        (0x1007, 0x02c9, "2.42.5000".into())
    );
    assert!(identity.board_id.starts_with("MT_") && identity.node_guid != 0, "{identity:?}");
    assert_eq!((caps.ports, caps.max_send_depth, caps.max_srq_depth), (2, 16351, 16383));
    let stages: Vec<_> = rig.device().stages().iter().map(|&(stage, _)| stage).collect();
    assert!(stages.len() == 8 && stages.is_sorted(), "{stages:?}");
    rig.device().check_health().unwrap();
}

#[test]
fn commands_come_in_linuxs_order() {
    let mut names = commands();
    names.retain(|name| !name.starts_with("QUERY_") && *name != "MAD_IFC");
    names.dedup();
    let expected = "MAP_FA RUN_FW MOD_STAT_CFG SET_ICM_SIZE MAP_ICM_AUX MAP_ICM INIT_HCA MAD_DEMUX \
        SW2HW_EQ MAP_EQ NOP SET_PORT INIT_PORT \
        CLOSE_PORT MAP_EQ HW2SW_EQ CLOSE_HCA UNMAP_ICM UNMAP_ICM_AUX UNMAP_FA";
    assert_eq!(names.join(" "), expected);
}

/// The first request comes before the ports are up. The interrupt thread answers in real time.
#[test]
fn the_firmwares_requests_are_answered() {
    for (link, interrupts) in [("eth", true), ("eth", false), ("ib", true)] {
        let options = OpenOptions::new().reset(Reset::Function).interrupts(interrupts);
        let rig = Rig::on(format!("model:link={link},request=join").parse().unwrap(), options);
        let after = |requests: &[&str]| {
            requests.iter().for_each(|kind| rig.card().inject(format!("request={kind}").parse().unwrap()));
            let census = rig.wait(|| Some(rig.card().census()).filter(|census| census.requests_waiting == 0));
            (census.requests_done, census.requests_refused, census.firmware_has_joined)
        };
        assert_eq!(after(&[]), (1, 0, true));
        assert_eq!(after(&["unknown", "join"]), (2, 1, true));
        assert_eq!(after(&["leave"]), (3, 1, false));
    }
}

/// The first doorbell arms the asynchronous EQ, where the firmware's request waits already.
#[test]
fn an_interrupt_that_comes_as_its_queue_is_armed_is_not_lost() -> Result<()> {
    /// Long enough for a handler that does not wait for the driver.
    const HEAD_START: Duration = Duration::from_millis(200);
    let locator = stepped("request=join");
    let card = locator.model().unwrap();
    let (same_card, has_rung) = (card.clone(), AtomicBool::new(false));
    let interrupt_at_once = move |interrupts: &Arc<Interrupts>| {
        if !has_rung.swap(true, SeqCst) {
            same_card.sleep(Duration::from_millis(1));
            assert_eq!(same_card.census().requests_waiting, 1);
            let (interrupts, (running, progress)) = (interrupts.clone(), mpsc::channel());
            std::thread::spawn(move || interrupts.serve(|| running.send(()).unwrap()));
            progress.recv_timeout(Duration::from_secs(60)).unwrap();
            // The channel closes when the handler returns.
            _ = progress.recv_timeout(HEAD_START);
        }
    };
    OpenOptions::new().open_on(Host::new(card, Arc::new(interrupt_at_once)))?.close()?;
    assert_left_clean(&locator);
    Ok(())
}

#[test]
fn every_reset_opens_every_card_again_and_again() {
    for options in ["card=cx3pro,flr=on", "card=cx3,flr=off", "card=cx2", "timing=real"] {
        let locator = stepped(options);
        for reset in [Reset::Soft, Reset::Soft, Reset::Reopen, Reset::Function, Reset::Soft] {
            OpenOptions::new().reset(reset).open(&locator).unwrap().close().unwrap();
            assert_left_clean(&locator);
        }
    }
}

#[test]
fn a_status_is_given_in_words() {
    let rig = Rig::model("");
    rig.card().inject("fail=SW2HW_CQ@1:0x0c".parse().unwrap());
    assert_fails(
        rig.device().completion_queue(1),
        "SW2HW_CQ (0x80) failed with status 0x0c: context memory is missing",
    );
    rig.cq(1);
}

#[test]
fn after_a_timeout_no_command_is_sent_and_nothing_is_freed() {
    let mut rig = Rig::model("");
    let region = rig.region(4096);
    rig.card().inject("hang=SW2HW_CQ@1".parse().unwrap());
    assert_fails(rig.device().completion_queue(1), "gave up on the firmware command SW2HW_CQ after 60s");
    let (usage, commands) = (rig.device().usage(), rig.card().census().commands);
    drop(region);
    assert_fails(rig.device().port(1).unwrap().query(), "since SW2HW_CQ did not finish");
    assert_eq!((rig.device().usage(), rig.card().census().commands, usage.cqs), (usage, commands, 1));
    assert_fails(rig.close(), "SW2HW_CQ");
}

#[test]
fn a_firmware_crash_is_reported_with_its_words() {
    let mut rig = Rig::model("");
    rig.card().inject("fatal=now".parse().unwrap());
    rig.settle();
    assert!(matches!(rig.device().check_health(), Err(Error::Fatal { words, .. }) if words.len() == 16));
    assert_fails(rig.device().completion_queue(1), "fatal error");
    assert_fails(rig.close(), "fatal error");
}

#[test]
fn like_linux_runs_traffic_on_every_card() {
    for card in ["cx2", "cx3", "cx3pro"] {
        let rig = Rig::on(stepped(&format!("card={card}")), OpenOptions::new().like_linux());
        assert_eq!(rig.card().census().qps, 4, "QP0 and QP1 of both ports");
        let (domain, mut cq) = (rig.domain(), rig.cq(1));
        let srq = rig.srq(&domain, &cq, 5..6);
        rig.link(&domain, SendQueueConfig::new(1)).send(srq.number(), &[]);
        assert_eq!(rig.tokens(&mut cq), [5]);
    }
}

#[test]
fn a_connectx_2_has_no_64_byte_entries() {
    let locator = stepped("card=cx2");
    assert_fails(OpenOptions::new().cqe_size(CqeSize::Bytes64).open(&locator), "only 32-byte");
    assert_left_clean(&locator);
}

/// Only the text is parsed: no test opens a card that it was not given.
#[test]
fn bad_names_are_explained() {
    for name in ["", "03:00", "03:20.0", "eth0", "mlx4_x", "mlx5_0", "models"] {
        assert_fails(name.parse::<Locator>(), "expected a PCI address such as 0000:03:00.0");
    }
    assert_fails("model:colour=red".parse::<Locator>(), "colour");
    for (name, shown) in [(" 0A:00.0\r\n", "0000:0a:00.0"), ("mlx4_1", "mlx4_1"), ("model:card=cx3", "model")]
    {
        assert_eq!(name.parse::<Locator>().unwrap().to_string(), shown);
    }
}
