//! The record that `ibv_xsrq_pingpong` exchanges: hex fields with colons between them, and a NUL.

use std::fmt;

use anyhow::{Context, Result};
use mlx4_vfio::{Gid, Qpn, Srqn};

use crate::peer::hex_fields;

pub(super) const RECORD_BYTES: usize = 66;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Address {
    pub(super) lid: u16,
    pub(super) target: Qpn,
    pub(super) initiator: Qpn,
    /// Of the first packet that this end sends.
    pub(super) psn: u32,
    pub(super) srqn: Srqn,
    /// All zeroes unless packets are to carry a GRH.
    pub(super) gid: Gid,
}

impl Address {
    pub(super) fn encode(&self) -> Vec<u8> {
        let Self { lid, target, initiator, psn, srqn, gid } = self;
        let (target, initiator, srqn, gid) = (target.get(), initiator.get(), srqn.get(), hex::encode(gid.0));
        format!("{lid:04x}:{target:06x}:{initiator:06x}:{psn:06x}:{srqn:06x}:{gid}\0").into_bytes()
    }

    pub(super) fn decode(record: &[u8]) -> Result<Self> {
        let text = String::from_utf8_lossy(record);
        Self::parse(&text).with_context(|| format!("the peer is no XRC ping-pong: it sent {text:?}"))
    }

    fn parse(text: &str) -> Result<Self> {
        let fields = hex_fields(text.trim_end_matches('\0'), &[4, 6, 6, 6, 6, 32])?;
        Ok(Self {
            lid: fields[0] as u16,
            target: Qpn::new(fields[1] as u32)?,
            initiator: Qpn::new(fields[2] as u32)?,
            psn: fields[3] as u32,
            srqn: Srqn::new(fields[4] as u32)?,
            gid: Gid(fields[5].to_be_bytes()),
        })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, target, initiator, psn, srqn, gid } = self;
        let (target, initiator, srqn) = (target.get(), initiator.get(), srqn.get());
        write!(
            f,
            "LID {lid:04x}, QPN RECV {target:06x} SEND {initiator:06x}, PSN {psn:06x}, SRQN {srqn:06x}, GID {gid}"
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const RECORD: &str = "0002:800a41:000a42:3b9ac9:000041:fe800000000000000002c90300c0de01\0";

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_record_is_refused_or_means_what_it_says(at in 0..RECORD_BYTES, byte: u8) {
            let mut bytes = RECORD.as_bytes().to_vec();
            prop_assert!(Address::decode(&bytes).is_ok());
            bytes[at] = byte;
            if let Ok(address) = Address::decode(&bytes) {
                prop_assert_eq!(address.encode(), bytes.to_ascii_lowercase());
            }
        }
    }
}
