//! perftest's exchange. In each step the client writes first, and each write is one whole value, since
//! the stock program takes it with a single read.

use std::fmt::{self, Write};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use mlx4_vfio::{Gid, Mtu, Qpn, RemoteAddress, Srqn};

use super::flags::name;
use super::plan::{Length, Plan, Side};
use super::statistics::Rates;
use crate::card::link::Link;
use crate::peer::{Peer, Sign, hex_fields};

/// From 6.28 on, two ends also swap a C structure whose size depends on the build. 6.29 skips that for this version.
const VERSION: &[u8; 5] = b"6.24\0";
const OLDEST_VERSION: f64 = 5.70;
/// Release 26.01.5, which swaps that structure with any peer.
const STUBBORN_VERSION: &str = "6.28";
/// From here on, a record that is not text has 8 more bytes before its GID.
const LONG_RECORDS_VERSION: f64 = 6.29;
const VERSION_BYTES: usize = 16;
/// After the version's NUL, where perftest sends zeroes and reads nothing: the terms follow.
const WITH_TERMS: u8 = b'M';

/// Small messages go round a page, one to a cache line.
#[derive(Clone, Copy)]
pub(super) struct Cycle {
    pub(super) bytes: u32,
    pub(super) line: u32,
}

/// What one end says of one QP.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Record {
    pub(super) lid: u16,
    /// How many reads it serves at once.
    pub(super) reads: u8,
    pub(super) qpn: Qpn,
    pub(super) psn: u32,
    pub(super) buffer: RemoteAddress,
    pub(super) gid: Option<Gid>,
    pub(super) srqn: Srqn,
}

impl Record {
    /// The length of [`Record::pack`], without its gap.
    const PACKED: usize = 56;

    fn encode(&self) -> Vec<u8> {
        let Self { lid, reads, qpn, psn, buffer: RemoteAddress { address, key }, gid, srqn } = self;
        let mut text = format!("{lid:04x}:{reads:04x}:{:06x}:{psn:06x}:{key:08x}:{address:016x}:", qpn.get());
        gid.iter().flat_map(|gid| gid.0).for_each(|byte| _ = write!(text, "{byte:02x}:"));
        format!("{text}{:08x}{}\0", srqn.get(), if gid.is_some() { ":" } else { "" }).into_bytes()
    }

    fn decode(bytes: &[u8], has_gid: bool) -> Result<Self> {
        let text = String::from_utf8_lossy(bytes);
        let gid_widths = if has_gid { &[2; 16][..] } else { &[] };
        let widths = [&[4, 4, 6, 6, 8, 16], gid_widths, &[8]].concat();
        let parse = || -> Result<Self> {
            let fields = hex_fields(text.trim_end_matches(['\0', ':']), &widths)?;
            Self::from_fields(&fields, has_gid)
        };
        parse().with_context(|| format!("the peer sent {text:?} for a QP; do both ends have the same flags?"))
    }

    /// In the order of the text, with a field for each byte of the GID.
    fn from_fields(fields: &[u128], has_gid: bool) -> Result<Self> {
        let last_lid = if fields[2] == u128::from(Qpn::MULTICAST.get()) { 0xfffe } else { 0xbfff };
        ensure!((u128::from(!has_gid)..=last_lid).contains(&fields[0]), "its LID is no port's");
        Ok(Self {
            lid: fields[0] as u16,
            reads: u8::try_from(fields[1]).context("it serves too many reads")?,
            qpn: Qpn::new(fields[2] as u32)?,
            psn: fields[3] as u32,
            buffer: RemoteAddress { key: fields[4] as u32, address: fields[5] as u64 },
            gid: has_gid.then(|| Gid(std::array::from_fn(|index| fields[6 + index] as u8))),
            srqn: Srqn::new(fields[fields.len() - 1] as u32)?,
        })
    }

    /// As it goes through the connection manager: perftest's own structure, big-endian, with `gap` bytes after the address.
    fn pack(&self, gap: usize) -> Vec<u8> {
        let Self { lid, reads, qpn, psn, buffer: RemoteAddress { address, key }, gid, srqn } = *self;
        let head = [lid.into(), reads.into(), qpn.get(), psn, key, 0].map(u32::to_be_bytes).concat();
        let tail = [srqn.get(), 0].map(u32::to_be_bytes).concat();
        [&head[..], &address.to_be_bytes(), &vec![0; gap], &gid.unwrap_or_default().0, &tail].concat()
    }

    /// `bytes` are as many as [`Record::pack`] gives.
    fn unpack(bytes: &[u8], has_gid: bool) -> Result<Self> {
        let number = |at: usize, len: usize| {
            bytes[at..][..len].iter().fold(0, |number, &byte| number << 8 | u128::from(byte))
        };
        let gid = bytes.len() - 24;
        let places = [0, 4, 8, 12, 16]
            .map(|at| (at, 4))
            .into_iter()
            .chain([(24, 8)])
            .chain((gid..gid + 16).map(|at| (at, 1)));
        let fields: Vec<_> = places.chain([(gid + 16, 4)]).map(|(at, len)| number(at, len)).collect();
        Self::from_fields(&fields, has_gid)
            .context("the peer's record of a QP makes no sense; do both ends have the same flags?")
    }
}

impl fmt::Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { lid, qpn, psn, buffer: RemoteAddress { address, key }, .. } = self;
        write!(f, "LID {lid:#04x} QPN {qpn} PSN {psn:#08x} RKey {key:#010x} VAddr {address:#016x}")?;
        if self.srqn.get() != 0 {
            write!(f, " SRQn {}", self.srqn)?;
        }
        self.gid.map_or(Ok(()), |gid| write!(f, " GID {gid}"))
    }
}

/// The flags that must agree, and this end's value of each. perftest compares none, and hangs.
/// Hosts are upgraded one at a time, so each term keeps its place and its text for the same flags.
pub(super) fn terms(plan: &Plan, link: &Link, gbits: bool) -> [(&'static str, String); 10] {
    let switch = |is_on| if is_on { "on" } else { "off" }.to_owned();
    let mut length = match plan.length {
        Length::Messages(count) => count.to_string(),
        Length::Time { .. } if plan.is_endless => "--run_infinitely".into(),
        Length::Time { whole, .. } => format!("{whole:?}"),
    };
    if plan.repeats > 1 {
        _ = write!(length, " with --repeat {}", plan.repeats);
    }
    [
        ("the test", name(plan.test)),
        (
            "--connection",
            name(plan.connection)
                + if plan.group.is_some() {
                    " with --mcg"
                } else if plan.by_cm {
                    " with -R"
                } else {
                    ""
                },
        ),
        ("--size or --all", if plan.is_sweep { "all".into() } else { plan.largest().to_string() }),
        ("--iters, --duration or --repeat", length),
        ("--qp", plan.qps.to_string()),
        ("--bidirectional", switch(plan.bidirectional)),
        ("--gid-index", switch(link.gid().is_some())),
        ("--report_gbits", switch(gbits)),
        ("--verify", switch(plan.verify)),
        (
            "--gid-index",
            link.roce
                .as_ref()
                .map_or("of InfiniBand".into(), |roce| format!("of RoCE v{}", roce.roce_version)),
        ),
    ]
}

/// Modulo a prime, so that values which differ in one character always differ here.
fn digest(value: &str) -> u8 {
    value.bytes().fold(0, |sum, byte| (sum * 131 + u32::from(byte)) % 251) as u8
}

pub(super) struct Exchange<'a> {
    pub(super) peer: &'a mut Peer,
    pub(super) side: Side,
    version: f64,
    /// The peer is `mlx4ctl`. Known after the greeting.
    pub(super) is_ours: bool,
}

impl<'a> Exchange<'a> {
    pub(super) fn new(peer: &'a mut Peer, side: Side) -> Self {
        Self { peer, side, version: OLDEST_VERSION, is_ours: false }
    }

    fn swap(&mut self, ours: &[u8], what: &str) -> Result<Vec<u8>> {
        if self.side == Side::Client {
            self.peer.send(ours)?;
        }
        let theirs = self.peer.receive(ours.len(), what)?;
        if self.side == Side::Server {
            self.peer.send(ours)?;
        }
        Ok(theirs)
    }

    fn swap_number<const N: usize>(&mut self, ours: [u8; N], what: &str) -> Result<u64> {
        Ok(self.swap(&ours, what)?.iter().fold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Swaps versions, and checks the terms of a peer that is `mlx4ctl`.
    pub(super) fn greet(&mut self, terms: &[(&str, String)]) -> Result<()> {
        let mut ours = [&VERSION[..], &[WITH_TERMS]].concat();
        ours.extend(terms.iter().map(|(_, value)| digest(value)));
        ours.resize(VERSION_BYTES, 0);
        let theirs = self.swap(&ours, "its version")?;

        let text = String::from_utf8_lossy(theirs.split(|&byte| byte == 0).next().unwrap_or_default());
        match text.parse::<f64>() {
            Ok(_) if text == STUBBORN_VERSION => bail!(
                "the peer is perftest {text} (release 26.01.5), which works only with its own build; use 25.10 or earlier, or 26.04 or later"
            ),
            Ok(version) if version >= OLDEST_VERSION => self.version = version,
            Ok(_) => bail!("the peer is perftest {text}, but {OLDEST_VERSION:.2} is the oldest that works"),
            Err(_) => bail!("the peer is no perftest: it sent {text:?} for its version"),
        }
        let Some(digests) = theirs[VERSION.len()..].strip_prefix(&[WITH_TERMS]) else { return Ok(()) };
        // Zeroes at the end are padding, and no terms.
        let stated = digests.iter().rposition(|&digest| digest != 0).map_or(0, |last| last + 1);
        for ((flag, value), &their_digest) in terms.iter().zip(&digests[..stated]) {
            ensure!(digest(value) == their_digest, "the two ends differ in {flag}, which is {value} here");
        }
        self.is_ours = true;
        Ok(())
    }

    /// In place of the last barrier, which perftest's `write_lat` lacks. If our last ACK was lost, the peer writes
    /// again, and our QP must still be there. perftest hangs up once it has finished, and `mlx4ctl` sends a byte.
    pub(super) fn linger(&mut self, at_most: Duration) {
        // The test is over, so a peer that has gone is no error.
        if self.is_ours {
            _ = self.peer.send(&[0]);
        }
        if self.peer.sign(at_most) == Sign::HasWritten {
            _ = self.peer.receive(1, "its last byte");
        }
    }

    /// The larger of each wins.
    pub(super) fn cycle(&mut self) -> Result<Cycle> {
        let mut agree = |ours: u32, largest: u32, what| {
            let theirs = self.swap_number(ours.to_be_bytes(), what)?;
            ensure!(
                theirs <= largest.into(),
                "the peer gives {theirs} bytes as {what}, of at most {largest}"
            );
            Ok(ours.max(theirs as u32))
        };
        Ok(Cycle { bytes: agree(4096, 2 << 20, "its page size")?, line: agree(64, 1024, "its cache line")? })
    }

    /// The smaller wins.
    pub(super) fn mtu(&mut self, ours: Mtu) -> Result<Mtu> {
        match self.swap(&[b'0' + ours.code(), 0], "its MTU")?[..] {
            [code @ b'1'..=b'5', _] => Ok(ours.min(Mtu::from_bytes(128 << (code - b'0'))?)),
            ref other => bail!("the peer sent {other:02x?} for its MTU"),
        }
    }

    /// A barrier before the ends have records, which therefore are all zeroes.
    pub(super) fn meet_in_cm(&mut self) -> Result<()> {
        self.swap(&vec![0; Record::PACKED + self.gap()], "the word that it connects").map(drop)
    }

    fn gap(&self) -> usize {
        if self.version >= LONG_RECORDS_VERSION { 8 } else { 0 }
    }

    /// The length is not negotiated: the peer's records are as long as ours.
    pub(super) fn records(&mut self, ours: &[Record]) -> Result<Vec<Record>> {
        let gap = self.gap();
        let swap = |record: &Record| {
            if self.peer.is_over_cm() {
                return Record::unpack(
                    &self.swap(&record.pack(gap), "the record of a QP")?,
                    record.gid.is_some(),
                );
            }
            let theirs = self.swap(&record.encode(), "the record of a QP")?;
            Record::decode(&theirs, record.gid.is_some())
        };
        ours.iter().map(swap).collect()
    }

    /// Records that both ends know already serve as a barrier.
    pub(super) fn repeat(&mut self, ours: &[Record], theirs: &[Record]) -> Result<()> {
        ensure!(
            self.records(ours)?.iter().zip(theirs).all(|(now, before)| now == before),
            "the peer is at another step; do both ends run the same test, with the same flags?"
        );
        Ok(())
    }

    /// Swaps the results of a bandwidth test: its size, and then its rates.
    pub(super) fn results(&mut self, size: u32, ours: &Rates) -> Result<(u64, Rates)> {
        let mut swap = |number: u64| self.swap_number(number.to_be_bytes(), "its results");
        let (size, messages) = (swap(size.into())?, swap(ours.messages)?);
        let mut rate = |ours: f64| swap(ours.to_bits()).map(f64::from_bits);
        let rates =
            Rates { messages, peak: rate(ours.peak)?, average: rate(ours.average)?, mpps: rate(ours.mpps)? };
        Ok((size, rates))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PLAIN: &str = "0002:0010:000a41:3b9ac9:88010100:00007f1234560000:00000041\0";

    #[test]
    fn records_have_perftests_two_lengths() {
        let record = Record::decode(PLAIN.as_bytes(), false).unwrap();
        assert_eq!((record.lid, record.reads, record.qpn.get(), record.srqn.get()), (2, 16, 0xa41, 0x41));
        assert_eq!(record.buffer, RemoteAddress { address: 0x7f12_3456_0000, key: 0x8801_0100 });
        assert_eq!((record.encode(), PLAIN.len()), (PLAIN.into(), 59));

        let global = Record { gid: Some(Gid(std::array::from_fn(|index| index as u8 * 17))), ..record };
        assert_eq!(global.encode().len(), 108);
        assert_eq!(Record::decode(&global.encode(), true).unwrap(), global);
        assert!(Record::decode(&global.encode()[..59], false).is_err());
    }

    #[test]
    fn packed_records_have_the_offsets_of_perftests_two_structures() {
        let record =
            Record { gid: Some(Gid([0xee; 16])), ..Record::decode(PLAIN.as_bytes(), false).unwrap() };
        let head = "00000002 00000010 00000a41 003b9ac9 88010100 00000000 00007f1234560000";
        for (gap, zeroes) in [(0, ""), (8, "0000000000000000")] {
            let expected = format!("{head}{zeroes}{}00000041 00000000", "ee".repeat(16)).replace(' ', "");
            assert_eq!(hex::encode(record.pack(gap)), expected);
            assert_eq!(Record::unpack(&record.pack(gap), true).unwrap(), record);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_damaged_record_is_refused_or_means_what_it_says(at in 0..58_usize, byte: u8) {
            let mut bytes = PLAIN.as_bytes().to_vec();
            bytes[at] = byte;
            if let Ok(record) = Record::decode(&bytes, false) {
                prop_assert_eq!(record.encode(), bytes.to_ascii_lowercase());
            }
        }
    }
}
