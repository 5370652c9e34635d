//! Config space, resets, the command register, bring-up and ports.

use mlx4_model::layout::boot::{dev_cap, init_hca, page, query_fw, set_port};
use mlx4_model::layout::command::hcr;
use mlx4_model::layout::mad::port_info;
use mlx4_model::layout::queue::{command_event, eqe, event};
use mlx4_model::{Card, DmaError, Options};

use crate::host::{BASE, HCR, Host, MTT_BASE, Memory, SEMAPHORE, build};

fn config(card: &Card, offset: usize) -> u32 {
    let mut dword = [0; 4];
    card.config_read(offset, &mut dword);
    u32::from_le_bytes(dword)
}

fn soft_reset(host: &Host) {
    host.card.bar_write(0, 0xf0010, &1_u32.to_be_bytes());
}

#[test]
fn a_bad_option_is_named_beside_the_good_ones() {
    for bad in ["colour=red", "card=cx4", "loss=101", "seed=x", "flr"] {
        let message = bad.parse::<Options>().unwrap_err().to_string();
        assert!(message.contains(bad) && message.contains("card=cx3pro|cx3|cx2"), "{message}");
    }
    assert!("fail=NO_SUCH".parse::<Options>().unwrap_err().to_string().contains("2RST_QP"));
}

#[test]
fn each_generation_boots_and_reports_itself() {
    for (card, id, version, reserved_mpts) in
        [("cx3pro", 0x1007, 42, 8), ("cx3", 0x1003, 11, 8), ("cx2", 0x673c, 9, 4)]
    {
        let mut host = Host::new(&format!("card={card}"));
        assert_eq!(config(&host.card, 0) >> 16, id);
        assert_eq!(query_fw::MINOR.get(&host.ok("QUERY_FW", 0, &[])), version);
        host.open();
        assert_eq!(dev_cap::LOG_RESERVED_MPTS.get(&host.ok("QUERY_DEV_CAP", 0, &[])), reserved_mpts);
    }
}

#[test]
fn a_soft_reset_answers_then_falls_silent_then_clears_config_space() {
    let mut host = Host::new("");
    soft_reset(&host);
    assert_eq!(config(&host.card, 4) & 6, 6);
    host.run(5);
    assert_eq!(config(&host.card, 0), u32::MAX);
    assert_eq!(host.register(HCR), u32::MAX);
    host.broke("access-during-reset", None);
    host.run(10);
    assert_eq!(config(&host.card, 4) & 6, 0);
    assert_eq!(host.register(HCR), u32::MAX);
    host.card.bar_write(0, HCR, &[0; 4]);
    host.broke("memory-decode-off", None);
    host.restart();
    host.open();
}

#[test]
fn only_a_card_with_flr_obeys_it() {
    for (option, eqs) in [("flr=on", 0), ("flr=off", 1)] {
        let mut host = Host::new(option);
        host.open();
        assert_eq!(config(&host.card, 0x64) >> 28 & 1, 1 - eqs);
        host.card.config_write(0x68, &[0, 0x80]);
        assert_eq!(host.card.census().eqs, eqs as usize);
    }
}

#[test]
fn reading_the_semaphore_stalls_firmware_until_a_reset() {
    let mut host = Host::new("");
    assert_eq!([host.register(SEMAPHORE), host.register(SEMAPHORE)], [0, 1]);
    host.post("RUN_FW", 0, 0, &[]);
    assert_eq!(host.wait(), None);
    host.broke("semaphore", None);
    host.card.reset();
    host.restart();
    host.open();

    let mut host = Host::new("semaphore=held");
    assert_eq!(host.register(SEMAPHORE), 1);
    soft_reset(&host);
    host.warned("semaphore", None);
}

#[test]
fn the_command_register_has_rules() {
    let mut host = Host::new("");
    host.card.bar_read(0, HCR, &mut [0; 8]);
    host.broke("register-access", None);
    host.post("NOP", 0, 0, &[(hcr::OPCODE, 0x777)]);
    host.card.bar_write(0, HCR, &[0; 4]);
    host.broke("command-busy", None);
    assert_eq!(host.wait(), Some(0x02));
    host.broke("command-unknown", None);
    assert_eq!(host.immediate("QUERY_DEV_CAP", 0, 0, 0), 0x04);
    host.broke("command-order", None);
    assert_eq!(host.immediate("MAP_FA", 0, 1, BASE + 16), 0x03);
    host.broke("command-parameter", Some("in_param"));
    assert_ne!(host.immediate("MAP_FA", 0, 1, 0x1000), 0);
    host.broke("dma-unmapped", Some("in_param"));
    host.card.config_write(4, &[2, 0]);
    assert_ne!(host.immediate("QUERY_FW", 0, 0, 0), 0);
    host.broke("bus-master-off", Some("out_param"));
    host.post("NOP", 0, 0, &[(hcr::TOGGLE, 1)]);
    assert_eq!(host.wait(), None);
    host.broke("command-toggle", Some("toggle"));
}

#[test]
fn a_command_can_end_with_an_event_and_an_interrupt() {
    let mut host = Host::new("");
    host.open();
    let (raise, raised) = std::sync::mpsc::channel();
    host.card.set_interrupt(0, Some(Box::new(move || raise.send(()).unwrap())));
    host.ring_eq(0, true);
    let mut nop = |token| {
        host.post("NOP", 0x1f, 0, &[(hcr::EVENT, 1), (hcr::TOKEN, token)]);
        host.run(1);
    };
    nop(0x1234);
    nop(0x1235);
    assert_eq!(raised.try_iter().count(), 1, "the EQ fires once until it is armed again");
    let events = host.events(event::COMMAND);
    assert_eq!(
        events.iter().map(|entry| command_event::TOKEN.get(entry)).collect::<Vec<_>>(),
        [0x1234, 0x1235]
    );
    host.ring_eq(1, true);
    assert_eq!(raised.try_iter().count(), 1, "one event is still unread");
    for _ in 0..128 {
        host.post("NOP", 0, 0, &[(hcr::EVENT, 1)]);
        host.run(1);
    }
    host.broke("eq-overrun", None);
}

#[test]
fn faults_strike_the_nth_command_once_and_outlast_a_reset() {
    let mut host = Host::new("fail=NOP@2:0x09,hang=QUERY_FW");
    host.card.reset();
    host.restart();
    assert_eq!([0; 3].map(|_| host.immediate("NOP", 0, 0, 0)), [0, 9, 0]);
    host.post("QUERY_FW", 0, 0, &[]);
    assert_eq!(host.wait(), None);
    host.card.reset();
    host.restart();
    host.open();
    assert_eq!(host.register(0x1f020), 0);
    host.card.inject("fatal=now".parse().unwrap());
    assert_ne!(host.register(0x1f020), 0);
    host.post("NOP", 0, 0, &[]);
    assert_eq!(host.wait(), None);
}

#[test]
fn mappings_never_overlap_or_split() {
    let card = Card::new(&Options::default());
    card.map_dma(0x1000, Memory::new(0x2000)).unwrap();
    assert_eq!(card.map_dma(0x2000, Memory::new(0x2000)), Err(DmaError::Overlap(0x1000)));
    assert_eq!([card.unmap_dma(0x1000, 0x1000), card.unmap_dma(0, u64::MAX)], [0, 0x2000]);
}

#[test]
fn page_lists_must_be_aligned_sufficient_and_distinct() {
    let mut host = Host::new("");
    let pages =
        |iova: u64, log| build(page::SIZE, &[(page::BUS_ADDRESS, iova >> 12), (page::LOG_PAGES, log)]);
    host.command("MAP_FA", 0, 1, &pages(BASE + 0x3000, 1));
    host.broke("page-list", Some("bus_address"));
    let lent = host.lend("MAP_FA", 0, 0x1000);
    host.command("MAP_FA", 0, 1, &pages(lent, 0));
    host.broke("page-list", Some("bus_address"));
    assert_eq!(host.command("RUN_FW", 0, 0, &[]), 0x04);
    host.broke("command-order", None);
    host.start_firmware();
    host.map_icm();
    let mut skewed = pages(host.alloc(0x2000), 1);
    page::ICM_ADDRESS.set(&mut skewed, 0x1_1000_u32);
    host.command("MAP_ICM", 0, 1, &skewed);
    host.broke("page-list", Some("icm_address"));
}

#[test]
fn init_hca_checks_its_tables() {
    let mut host = Host::new("card=cx2");
    host.start_firmware();
    host.map_icm();
    for (field, value, rule) in [
        (init_hca::VERSION, 1, "field-range"),
        (init_hca::CQE_64, 1, "field-range"),
        (init_hca::ALTC_BASE, MTT_BASE + 0xe_1000, "icm-layout"),
        (init_hca::ALTC_BASE, MTT_BASE + 0xd_8000, "icm-layout"),
        (init_hca::ALTC_BASE, MTT_BASE + 0x20_0000, "icm-layout"),
        (init_hca::MANAGED_STEERING, 1, "not-modelled"),
    ] {
        assert_ne!(host.command("INIT_HCA", 0, 0, &Host::profile(&[(field, value)])), 0);
        host.broke(rule, Some(&field.name()));
    }
    assert_eq!(host.immediate("UNMAP_ICM", 0, 1, MTT_BASE + 0xc_0000), 0);
    host.command("INIT_HCA", 0, 0, &Host::profile(&[]));
    host.broke("icm-unbacked", Some("srqc_base"));
}

#[test]
fn shutdown_in_order_gives_every_page_back() {
    let mut host = Host::new("");
    host.open();
    host.immediate("UNMAP_ICM", 0, 1, 0);
    host.broke("icm-unmap", None);
    host.ok("CLOSE_HCA", 0, &[]);
    host.command("UNMAP_FA", 0, 0, &[]);
    host.broke("command-order", None);
    for array in 0..5 {
        assert_eq!(host.immediate("UNMAP_ICM", 0, 256, array << 30), 0);
    }
    host.ok("UNMAP_ICM_AUX", 0, &[]);
    host.ok("UNMAP_FA", 0, &[]);
    assert_eq!(host.card.census().lent_bytes, 0);
}

#[test]
fn a_port_trains_and_then_climbs_one_state_at_a_time() {
    let mut host = Host::new("activation=paired");
    host.open();
    let state = |host: &mut Host| port_info::STATE.get(&host.port_info(1, &[]).1);
    assert_eq!(state(&mut host), 1);
    host.start_ports();
    assert_eq!(state(&mut host), 2);
    assert_eq!(host.port_info(1, &[(port_info::STATE, 4)]).0, 0x1c);
    assert_eq!(host.port_info(1, &[(port_info::LID, 1), (port_info::PHYSICAL_STATE, 5)]).0, 0x1c);
    assert_eq!(host.port_info(1, &[(port_info::LID, 1), (port_info::STATE, 3)]).0, 0);
    assert_eq!(host.port_info(1, &[(port_info::STATE, 4)]).0, 0x1c, "the neighbour is not armed");
    assert_eq!(host.port_info(2, &[(port_info::LID, 2), (port_info::STATE, 3)]).0, 0);
    assert_eq!(host.port_info(1, &[(port_info::STATE, 4)]).0, 0);
    host.card.inject("flap=2".parse().unwrap());
    assert_eq!(state(&mut host), 1);
    let subtypes: Vec<_> =
        host.events(event::PORT_CHANGE).iter().map(|entry| eqe::SUBTYPE.get(entry)).collect();
    assert_eq!(subtypes, [4, 1, 1]);
    assert_eq!(host.events(event::MANAGEMENT_CHANGE).len(), 2);
}

#[test]
fn a_connectx_2_refuses_eight_vls_at_the_largest_mtu() {
    let mut host = Host::new("card=cx2");
    host.open();
    let caps = |vls| {
        [
            (set_port::SET_MTU_CAP, 1),
            (set_port::SET_VL_CAP, 1),
            (set_port::MTU_CAP, 5),
            (set_port::VL_CAP, vls),
        ]
    };
    assert_eq!(
        [8, 4].map(|vls| host.command("SET_PORT", 0, 1, &build(set_port::SIZE, &caps(vls)))),
        [0x40, 0]
    );
}

#[test]
fn the_card_runs_on_its_own_thread() {
    let mut host = Host::on(Card::new(&Options::default()));
    host.open();
    assert_eq!(host.card.census().eqs, 1);
}

/// The tables lie in any order and have any size, their pages come in any order, and queries come at any time.
#[test]
fn any_profile_and_any_order_boot() {
    use init_hca::*;
    for seed in 0..20 {
        let (mut rng, mut host) = (fastrand::Rng::with_seed(seed), Host::new("card=cx3"));
        let log = u64::from(rng.u8(9..=11));
        let mut tables = [
            (MTT_BASE, 0x1_0000),
            (RDMARC_BASE, 128 << log),
            (QPC_BASE, 256 << log),
            (SRQC_BASE, 128 << log),
            (CQC_BASE, 128 << log),
            (ALTC_BASE, 64 << log),
            (DMPT_BASE, 64 << log),
            (MCG_BASE, 0x1000),
            (EQC_BASE, 0x1000),
            (AUXC_BASE, 0x1000),
            (CMPT_BASE, 1 << 32),
        ];
        rng.shuffle(&mut tables);
        let (mut fields, mut pages, mut end) = (Vec::new(), Vec::new(), 0_u64);
        for (field, size) in tables {
            let base = end.next_multiple_of(size);
            fields.push((field, base >> field.position().2));
            pages.extend(if field == CMPT_BASE {
                (0..4).map(|n| (base + (n << 30), 0x4000)).collect()
            } else {
                vec![(base, size)]
            });
            end = base + size;
        }
        fields.extend([LOG_QPS, LOG_SRQS, LOG_CQS, LOG_MPTS].map(|field| (field, log)));
        rng.shuffle(&mut pages);

        host.start_firmware();
        assert_eq!(host.immediate("SET_ICM_SIZE", 0, 0, end), 0);
        host.lend("MAP_ICM_AUX", 0, 18 << 20);
        for (address, size) in pages {
            host.ok(
                rng.choice(["QUERY_FW", "QUERY_DEV_CAP", "QUERY_PORT", "QUERY_ADAPTER", "NOP"]).unwrap(),
                1,
                &[],
            );
            host.lend("MAP_ICM", address, size);
        }
        host.ok("INIT_HCA", 0, &Host::profile(&fields));
        host.start_ports();
        assert_eq!(port_info::STATE.get(&host.port_info(2, &[]).1), 2, "seed {seed}");
    }
}
