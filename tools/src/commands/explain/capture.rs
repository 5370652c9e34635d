//! What a packet capture shows.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::Result;
use pcap_file::DataLink;
use pcap_file::pcap::PcapReader;

use super::account::Account;

const ERF_HEADER: usize = 16;
const ERF_INFINIBAND: u8 = 21;
const SERVICES: [&str; 8] = ["RC", "UC", "RD", "UD", "other", "XRC", "other", "other"];
const ACKNOWLEDGE: u8 = 0x11;

/// As in either byte order, and with either unit of time.
pub(super) fn is_start(head: &[u8]) -> bool {
    let magics = [0xa1b2_c3d4_u32, 0xa1b2_3c4d];
    magics
        .iter()
        .any(|magic| head.starts_with(&magic.to_be_bytes()) || head.starts_with(&magic.to_le_bytes()))
}

/// The base transport header and what follows, of an InfiniBand packet or of a frame of RoCE.
fn transport(record: &[u8]) -> Option<&[u8]> {
    const GRH: usize = 40;
    let packet = record.get(ERF_HEADER..)?;
    if record[8] & 0x7f == ERF_INFINIBAND {
        return packet.get(8 + if packet.get(1)? & 3 == 3 { GRH } else { 0 }..);
    }
    // Two bytes of ERF's come before the two MACs, and a VLAN tag may follow them.
    let frame = packet.get(14..)?;
    match frame.strip_prefix(&[0x81, 0]).map_or(Some(frame), |tagged| tagged.get(2..))? {
        [0x89, 0x15, rest @ ..] => rest.get(GRH..),
        [0x08, 0x00, rest @ ..] => rest.get(28..),
        [0x86, 0xdd, rest @ ..] => rest.get(GRH + 8..),
        _ => None,
    }
}

fn describe(header: &[u8]) -> Option<String> {
    let (&opcode, syndrome) = (header.first()?, header.get(12));
    let what = match (opcode & 0x1f, syndrome.map(|syndrome| (syndrome >> 5, syndrome & 0x1f))) {
        (ACKNOWLEDGE, Some((1, _))) => "NAK, receiver not ready",
        (ACKNOWLEDGE, Some((3, 0))) => "NAK, out of sequence",
        (ACKNOWLEDGE, Some((3, 1))) => "NAK, invalid request",
        (ACKNOWLEDGE, Some((3, 2))) => "NAK, remote access error",
        (ACKNOWLEDGE, Some((3, _))) => "NAK, remote operation error",
        (0x11 | 0x12, _) => "acknowledgement",
        (0x06..=0x0b, _) => "RDMA write",
        (0x0c..=0x10, _) => "RDMA read",
        (0x13 | 0x14, _) => "atomic",
        _ => "send",
    };
    Some(format!("{} {what}", SERVICES[usize::from(opcode >> 5)]))
}

pub(super) fn account(file: impl Read) -> Result<Account> {
    let (mut account, mut reader, mut counts) =
        (Account::new("a packet capture"), PcapReader::new(file)?, BTreeMap::<_, u64>::new());
    let is_erf = reader.header().datalink == DataLink::ERF;
    while let Some(packet) = reader.next_raw_packet() {
        let Ok(packet) = packet else {
            account.find("Its last packet is cut short.");
            break;
        };
        let what = transport(&packet.data).filter(|_| is_erf).and_then(describe);
        *counts.entry(what.unwrap_or("not RDMA".into())).or_default() += 1;
    }
    account.find(format!("It has {} packets.", counts.values().sum::<u64>()));
    for (what, count) in counts {
        account.find(format!("{what}: {count}"));
        if what.contains("NAK") {
            account.advise("In Wireshark, the filter `infiniband.aeth.syndrome >= 32` shows each NAK.");
        }
        account.facts.insert(what, count.to_string());
    }
    Ok(account)
}
