//! When an EQ interrupts, and how: by MSI-X, or by INTx while that is off.

use std::sync::mpsc::{Receiver, channel};

use mlx4_model::layout::command::hcr;
use mlx4_model::layout::context::eqc;
use mlx4_model::layout::queue::event;

use crate::host::{Host, build};
use crate::queues::EQN;

const CLEAR: u64 = 0xf0058;
const INTA: u32 = 1 << 31;

fn opened() -> Host {
    let mut host = Host::new("");
    host.open();
    host
}

fn raise_event(host: &mut Host) {
    host.post("NOP", 0, 0, &[(hcr::EVENT, 1)]);
    host.run(1);
}

type Handler = Box<dyn Fn() + Send + Sync>;

fn handler() -> (Option<Handler>, Receiver<()>) {
    let (raise, raised) = channel();
    (Some(Box::new(move || raise.send(()).unwrap())), raised)
}

/// The line, and Interrupt Status in config space.
fn intx(host: &Host) -> (bool, bool) {
    let mut status = [0; 2];
    host.card.config_read(6, &mut status);
    (host.card.asserts_intx(), status[0] & 8 != 0)
}

#[test]
fn intx_stays_asserted_until_its_own_bit_is_cleared() {
    let mut host = opened();
    let (raise, raised) = handler();
    host.card.set_legacy_interrupt(raise);
    assert_eq!(intx(&host), (false, false));
    raise_event(&mut host);
    host.ring_eq(1, true);
    raise_event(&mut host);
    host.ring_eq(2, false);
    for (offset, bits) in [(CLEAR, !INTA), (CLEAR + 4, u32::MAX)] {
        host.card.bar_write(0, offset, &bits.to_be_bytes());
    }
    host.run(1000);
    assert_eq!((intx(&host), raised.try_iter().count()), ((true, true), 1));
    host.card.bar_write(0, CLEAR, &INTA.to_be_bytes());
    assert_eq!(intx(&host), (false, false));

    raise_event(&mut host);
    assert_eq!(intx(&host), (false, false), "the EQ has fired");
    host.ring_eq(2, true);
    assert_eq!((intx(&host), host.card.census().legacy_interrupts), ((true, true), 2));
    host.card.reset();
    assert_eq!(intx(&host), (false, false));
}

#[test]
fn interrupt_disable_hides_the_line_but_not_the_status() {
    let mut host = opened();
    let (raise, raised) = handler();
    host.card.set_legacy_interrupt(raise);
    host.card.config_write(4, &[6, 4]);
    raise_event(&mut host);
    assert_eq!((intx(&host), raised.try_iter().count()), ((false, true), 0));
    host.card.config_write(4, &[6, 0]);
    assert_eq!((intx(&host), raised.try_iter().count()), ((true, true), 1));
}

#[test]
fn an_eq_that_is_created_fired_and_never_armed_is_silent() {
    let mut host = opened();
    assert_eq!(host.immediate("MAP_EQ", 0, 1 << 31 | EQN, u64::MAX), 0);
    let mtt = eqc::MTT_ADDRESS.get(&host.ok("HW2SW_EQ", EQN, &[]));
    host.ok(
        "SW2HW_EQ",
        EQN,
        &build(eqc::SIZE, &[(eqc::STATE, 10), (eqc::LOG_SIZE, 7), (eqc::MTT_ADDRESS, mtt)]),
    );
    assert_eq!(host.immediate("MAP_EQ", 0, EQN, u64::MAX), 0);
    for consumed in 1..=3 {
        raise_event(&mut host);
        host.ring_eq(consumed, false);
    }
    assert_eq!((host.events(event::COMMAND).len(), host.card.census().legacy_interrupts), (3, 0));
}

#[test]
fn a_vector_needs_a_first_arming_doorbell_and_waits_for_its_handler() {
    let mut host = opened();
    host.card.config_write(0x9f, &[0x80]);
    let (raise, raised) = handler();
    host.card.set_interrupt(0, raise);
    raise_event(&mut host);
    assert_eq!(raised.try_iter().count(), 0);
    host.ring_eq(0, true);
    assert_eq!(raised.try_iter().count(), 1);

    host.card.set_interrupt(0, None);
    host.ring_eq(0, true);
    let (raise, raised) = handler();
    host.card.set_interrupt(0, raise);
    assert_eq!((raised.try_iter().count(), host.card.census().legacy_interrupts), (1, 0));
}
