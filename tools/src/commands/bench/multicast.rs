//! The groups of a multicast test.

use anyhow::{Result, ensure};
use mlx4_fabric::sa::{DEFAULT_PKEY, Join, Membership, SubnetAdmin};
use mlx4_vfio::Gid;

use super::channel::QKEY;

/// perftest's, unless `--MGID` names one.
pub(super) const DEFAULT_GROUP: Gid = Gid([0xff, 1, 0, 0, 0, 2, 0xc9, 0x85, 0, 0, 0, 0, 0, 0, 0, 0]);
/// With no subnet manager there is no switch, and any multicast LID will do.
const ANY_LID: u16 = 0xc000;

/// As perftest takes it, in 16 numbers with colons between them, or as an IPv6 address.
pub(super) fn parse_group(text: &str) -> Result<Gid> {
    let byte = |number: &str| match number.to_ascii_lowercase().as_str() {
        hex if let Some(digits) = hex.strip_prefix("0x") => u8::from_str_radix(digits, 16).ok(),
        octal if octal.starts_with('0') => u8::from_str_radix(octal, 8).ok(),
        decimal => decimal.parse().ok(),
    };
    let numbers =
        text.split(':').map(byte).collect::<Option<Vec<_>>>().and_then(|bytes| bytes.try_into().ok());
    let group = numbers
        .or(text.parse::<std::net::Ipv6Addr>().ok().map(|address| address.octets()))
        .map(Gid)
        .unwrap_or_default();
    ensure!(
        group.is_multicast(),
        "a group is 16 numbers such as 255:1:0:0:0:2:201:133:0:0:0:0:0:0:0:0, or a GID that starts with ff"
    );
    Ok(group)
}

/// The groups that one end is in, until this is dropped.
pub(super) struct Groups<'a> {
    /// None where no subnet manager runs.
    admin: Option<&'a SubnetAdmin>,
    memberships: Vec<Membership>,
}

impl<'a> Groups<'a> {
    pub(super) fn new(admin: Option<&'a SubnetAdmin>) -> Self {
        Self { admin, memberships: Vec::new() }
    }

    /// A sender must join too, for switches to take its packets. Gives the group's LID.
    pub(super) fn join(&mut self, group: Gid) -> Result<u16> {
        let Some(admin) = self.admin else { return Ok(ANY_LID) };
        let (membership, record) = admin.join(Join::new(group, DEFAULT_PKEY).or_create(QKEY))?;
        self.memberships.push(membership);
        Ok(record.lid)
    }
}
