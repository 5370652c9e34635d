//! An interface for an Ethernet port, so that the host has the port's addresses: libfabric looks for a card by them, and
//! programs meet over TCP before they use RDMA.

use std::io::ErrorKind;

use ipnet::IpNet;
use mlx4_vfio::{Device, Frames, PostError};
use rustix::event::{PollFd, PollFlags, poll};
use tun_rs::SyncDevice;

use crate::error::{Error, Result};
use crate::service::{TICK, Worker};
use crate::tun;

/// Where a tag goes: after the two MACs.
const TAG_AT: usize = 12;
const TAGGED: [u8; 2] = [0x81, 0x00];
const VLAN: u16 = 0xfff;
/// Frames in one direction before the other has its turn.
const BUDGET: usize = 32;

/// A TAP device that is joined to the port, and goes when this is dropped.
pub(crate) struct Interface {
    pub(crate) name: String,
    _worker: Worker,
}

impl Interface {
    pub(crate) fn start(device: &Device, port: u8, addresses: &[IpNet], vlan: Option<u16>) -> Result<Self> {
        let (frames, mac) = (device.frames(port)?, device.port(port)?.query()?.mac);
        let (tap, name) = tun::create("roce%d", frames.mtu(), addresses, mac)?;
        let (mut scratch, own) = (vec![0; u16::MAX.into()], name.clone());
        let step = move || {
            carry(&frames, &tap, vlan, &mut scratch)
                .inspect_err(|error| log::warn!("{own} has stopped: {error}"))
                .is_ok()
        };
        Ok(Self { name, _worker: Worker::start("mlx4-ethernet", step)? })
    }
}

/// The frame without its tag, if it is on `vlan`. VLAN 0 only carries a priority.
fn untagged(mut frame: Vec<u8>, vlan: Option<u16>) -> Option<Vec<u8>> {
    let &[first, second, high, low] = frame.get(TAG_AT..)?.first_chunk()?;
    let id = ([first, second] == TAGGED).then(|| u16::from_be_bytes([high, low]) & VLAN);
    id.inspect(|_| drop(frame.drain(TAG_AT..TAG_AT + 4)));
    (id.filter(|&id| id != 0) == vlan).then_some(frame)
}

fn carry(frames: &Frames, tap: &SyncDevice, vlan: Option<u16>, scratch: &mut [u8]) -> Result<()> {
    // A signal only means an early look.
    let _ = poll(
        &mut [PollFd::new(frames, PollFlags::IN), PollFd::new(tap, PollFlags::IN)],
        TICK.try_into().ok().as_ref(),
    );
    for _ in 0..BUDGET {
        let Some(frame) = frames.receive(Default::default())? else { break };
        // The host refuses it while the interface is down.
        drop(untagged(frame, vlan).map(|frame| tap.send(&frame)));
    }
    for _ in 0..BUDGET {
        let (macs, rest) = match tap.recv(scratch) {
            Ok(len) => scratch[..len].split_at(TAG_AT.min(len)),
            Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
            Err(error) => return Err(Error::io("reading from the interface")(error)),
        };
        let tag = vlan.map(|id| [TAGGED, id.to_be_bytes()].concat()).unwrap_or_default();
        match frames.send(&[macs, &tag, rest].concat()) {
            // It is lost, as on a busy link, or since the host has raised the MTU beyond the port's.
            Ok(())
            | Err(mlx4_vfio::Error::Post(PostError::QueueFull) | mlx4_vfio::Error::OutOfRange { .. }) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn only_a_frame_of_the_vlan_reaches_the_host(tag in 0..3_u8, vlan in prop::option::of(1..3_u16), len in 0..20_usize) {
            let frame = [&[7; TAG_AT][..], &TAGGED, &[0xe0, tag], &[9; 4]].concat();
            let is_due = len >= 16 && u16::from(tag) == vlan.unwrap_or(0);
            prop_assert_eq!(untagged(frame[..len].into(), vlan), is_due.then(|| [&frame[..TAG_AT], &frame[16..len]].concat()));
        }
    }
}
