//! What has gone wrong for owners of these cards, and for users of VFIO. `docs/evidence.md` lists the reports.

use std::sync::{Arc, Mutex};

use mlx4_vfio::inspect::Inspector;
use mlx4_vfio::*;

use crate::bring_up::{assert_left_clean, commands};
use crate::rig::{Rig, TIMEOUT, assert_fails, stepped};

/// The model goes on answering after the reset write, falls silent, and returns with config space cleared.
#[test]
fn a_reset_that_takes_effect_late_is_waited_out() {
    const BAR0: usize = 0x10;
    let locator = stepped("card=cx2,timing=real");
    let (card, address) = (locator.model().unwrap(), 0xdf10_0004_u32.to_le_bytes());
    card.config_write(BAR0, &address);
    OpenOptions::new().reset(Reset::Soft).open(&locator).unwrap().close().unwrap();
    let mut restored = [0; 4];
    card.config_read(BAR0, &mut restored);
    assert_eq!(restored, address);
    assert_left_clean(&locator);
}

/// A read of the semaphore would stall RUN_FW.
#[test]
fn snapshots_between_the_stages_do_not_stall_the_firmware() {
    let (locator, inspector) = (stepped(""), Inspector::new());
    let (onlooker, records) = (inspector.clone(), Arc::new(Mutex::new(Vec::new())));
    let counts = records.clone();
    let options = OpenOptions::new().inspector(inspector).trace(move |event| {
        if let trace::Event::Stage { .. } = event {
            let count = onlooker.snapshot().unwrap().records.len();
            counts.lock().unwrap().push(count);
        }
    });
    options.open(&locator).unwrap().close().unwrap();
    assert_eq!(*records.lock().unwrap(), [0, 0, 0, 0, 0, 0, 4, 13]);
    assert_left_clean(&locator);
}

#[test]
fn a_held_semaphore_is_named_and_no_reset_is_written() {
    let options = OpenOptions::new().trace(|event| assert!(!matches!(event, trace::Event::Reset { .. })));
    assert_fails(
        options.open(&stepped("semaphore=held")),
        "stage reset: gave up on the card's flash semaphore after 10s",
    );
}

#[test]
fn a_semaphore_that_reads_all_ones_after_a_reset_is_waited_for() {
    for reset in [Reset::Soft, Reset::Reopen, Reset::Function] {
        let locator = stepped("wake=9000");
        OpenOptions::new().reset(reset).open(&locator).unwrap().close().unwrap();
        assert_left_clean(&locator);
    }
    assert_fails(OpenOptions::new().open(&stepped("wake=11000")), "its registers read all ones");
}

/// A read would take it, and a crash would then lock Linux out.
#[test]
fn the_ownership_word_is_never_taken() {
    let (locator, inspector) = (stepped(""), Inspector::new());
    for _ in 0..2 {
        let _device = OpenOptions::new().inspector(inspector.clone()).open(&locator).unwrap();
        inspector.snapshot().unwrap();
        let mut word = [0xff; 4];
        locator.model().unwrap().bar_read(0, 0x8069c, &mut word);
        assert_eq!(word, [0; 4]);
    }
}

#[test]
fn a_bar_that_reads_all_ones_is_named() {
    for reset in [Reset::Reopen, Reset::Function] {
        assert_fails(
            OpenOptions::new().reset(reset).open(&stepped("bus=dead")),
            "its registers read all ones",
        );
    }
}

#[test]
fn a_hung_command_is_survived_even_if_the_reset_fails() {
    let mut names = commands();
    names.sort();
    names.dedup();
    for name in names {
        let locator = stepped(&format!("hang={name},reset=fails"));
        let (card, at_stop) = (locator.model().unwrap().clone(), Arc::new(Mutex::new(None)));
        let seen = at_stop.clone();
        let options = OpenOptions::new().trace(move |event| {
            if let trace::Event::ConfigWrite { offset: 4, data, .. } = event {
                *seen.lock().unwrap() = Some((data[0] & 4, card.census().dma_bytes));
            }
        });
        assert_fails(options.open(&locator).and_then(Device::close), &format!("firmware command {name}"));
        let (masters_the_bus, mapped) = at_stop.lock().unwrap().unwrap();
        assert!(masters_the_bus == 0 && mapped > 0, "{name}: memory went before bus mastering");
        assert_left_clean(&locator);
    }
}

#[test]
fn without_msix_there_is_no_falling_back_to_intx() {
    assert_fails(OpenOptions::new().open(&stepped("msix=off")), "MSI-X could not be enabled");
    let rig = Rig::on(stepped("msix=off"), OpenOptions::new().interrupts(false));
    rig.expect_event(Event::PortActive(1));
    assert_eq!(rig.card().census().legacy_interrupts, 0);
}

#[test]
fn lost_interrupts_are_blamed_and_can_be_done_without() {
    assert_fails(OpenOptions::new().open(&stepped("interrupts=lost")), "interrupt delivery is broken");
    let rig = Rig::on(stepped("interrupts=lost"), OpenOptions::new().interrupts(false));
    rig.expect_event(Event::PortActive(1));
}

#[test]
fn an_ethernet_only_port_points_to_the_other() {
    let rig = Rig::model("port2=eth");
    let (port, start) = (rig.device().port(2).unwrap(), rig.device().now());
    assert_fails(port.activate(2, TIMEOUT), "port 2 can only do Ethernet; use port 1");
    assert!(rig.device().now() - start < TIMEOUT / 100);
}

#[test]
fn the_limit_on_mappings_is_named_and_queues_do_not_reach_it() {
    let rig = Rig::on(stepped("mappings=32"), OpenOptions::new().profile(Profile::default().srqs(4096)));
    let (domain, cq) = (rig.domain(), rig.cq(4095));
    let _srqs: Vec<_> = (0..3000).map(|_| rig.srq(&domain, &cq, 0..1)).collect();
    let mut regions: Vec<_> = std::iter::from_fn(|| Region::new(rig.pd(), 1 << 20).ok()).collect();
    assert_fails(Region::new(rig.pd(), 1 << 20), "dma_entry_limit");
    regions.pop().unwrap();
    rig.region(1 << 20);
}

/// Below 4 GiB a PC has its window for MSI writes, and its bridges'.
#[test]
fn no_mapping_touches_a_hole_in_the_iova_space() {
    for iommu in ["intel", "amd"] {
        let inspector = Inspector::new();
        let rig =
            Rig::on(stepped(&format!("iommu={iommu}")), OpenOptions::new().inspector(inspector.clone()));
        let _regions: Vec<_> = (0..24).map(|nth| rig.region(3 << (19 + nth % 12))).collect();
        let (allowed, mappings) = (rig.card().iova_ranges(), inspector.snapshot().unwrap().mappings);
        assert!(mappings.iter().all(|mapping| mapping.start >= 1 << 32), "one is in the PCI hole's range");
        for mapping in mappings {
            let is_inside = allowed
                .iter()
                .any(|range| range.contains(&mapping.start) && range.contains(&(mapping.end - 1)));
            assert!(is_inside, "{mapping:#x?}");
        }
    }
}

#[test]
fn a_range_that_was_not_unmapped_is_never_used_again() {
    let (locator, inspector) = (stepped(""), Inspector::new());
    let (card, device) =
        (locator.model().unwrap(), OpenOptions::new().inspector(inspector.clone()).open(&locator).unwrap());
    let pd = device.protection_domain().unwrap();
    let region = Region::new(&pd, 4 << 20).unwrap();
    let before = inspector.snapshot().unwrap().mappings;
    card.inject("unmap=ignored".parse().unwrap());
    drop(region);
    card.inject("unmap=obeyed".parse().unwrap());
    assert_eq!(inspector.snapshot().unwrap().mappings, before);
    // The model refuses a range that overlaps another.
    let _next = Region::new(&pd, 4 << 20).unwrap();
    assert_eq!(inspector.snapshot().unwrap().mappings.len(), before.len() + 1);
}

#[test]
fn a_range_that_is_mapped_already_is_an_error() {
    struct Squatter;
    impl model::HostMemory for Squatter {
        fn size(&self) -> usize {
            1 << 38
        }
        fn read(&self, _: usize, _: &mut [u8]) {}
        fn write(&self, _: usize, _: &[u8]) {}
    }
    let rig = Rig::model("");
    rig.card().map_dma(1 << 33, Arc::new(Squatter)).unwrap();
    assert_fails(Region::new(rig.pd(), 3 << 30), "overlaps the DMA mapping");
    rig.card().unmap_dma(1 << 33, 1 << 38);
}
