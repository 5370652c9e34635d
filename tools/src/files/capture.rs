//! The model's packets in a file for Wireshark, as ibdump writes them: pcap, with an ERF header on each.

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use mlx4_model::{Card, Sent};
use pcap_file::DataLink;
use pcap_file::pcap::{PcapHeader, PcapPacket, PcapWriter};

use crate::files::output::Journal;

const ERF_HEADER: usize = 16;
const ERF_ETHERNET: u8 = 2;
const ERF_INFINIBAND: u8 = 21;
const ERF_VARYING_LENGTH: u8 = 1 << 2;

fn header() -> PcapHeader {
    PcapHeader { datalink: DataLink::ERF, ..PcapHeader::default() }
}

/// Has every packet of `cards` written to `path` as it is sent.
pub fn start(path: &Path, cards: &[Card]) -> Result<()> {
    let mut start = Vec::new();
    PcapWriter::with_header(&mut start, header())?;
    let journal =
        Journal::open(path, start).with_context(|| format!("cannot write the capture {}", path.display()))?;
    let writer = Arc::new(Mutex::new(Some(journal)));
    for (index, card) in cards.iter().enumerate() {
        let (writer, path) = (writer.clone(), path.to_owned());
        card.tap(Some(Box::new(move |packet| {
            let mut slot = writer.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some(Err(error)) = slot.as_mut().map(|writer| append(writer, index as u8, packet)) {
                log::warn!("the capture {} ends here: {error}", path.display());
                *slot = None;
            }
        })));
    }
    Ok(())
}

fn append(journal: &mut Journal, card: u8, Sent { port, is_ethernet, bytes, .. }: Sent<'_>) -> Result<()> {
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or(Duration::ZERO);
    // Seconds, with 32 bits of binary fraction. It is the header's one little-endian field.
    let time = ((now.as_nanos() << 32) / 1_000_000_000) as u64;
    // Two bytes of padding align a frame's payload.
    let (kind, padding) = if is_ethernet { (ERF_ETHERNET, &[0; 2][..]) } else { (ERF_INFINIBAND, &[][..]) };
    let lengths = [ERF_HEADER + padding.len() + bytes.len(), 0, bytes.len()]
        .map(|length| (length as u16).to_be_bytes());
    let kind = [kind, ERF_VARYING_LENGTH | (2 * card + port - 1)];
    let record = [&time.to_le_bytes()[..], &kind, lengths.as_flattened(), padding, bytes].concat();
    // The encoder always starts with the file's header, which is left out here.
    let mut bytes = Vec::new();
    let mut encoder = PcapWriter::with_header(&mut bytes, header())?;
    let length = encoder.write_packet(&PcapPacket::new(now, record.len() as u32, record)?)?;
    Ok(journal.append(&bytes[bytes.len() - length..])?)
}
