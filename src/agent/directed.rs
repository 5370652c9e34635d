//! Directed routes, as a card follows them: it is at one end, and forwards nothing. Linux: `core/smi.c`.
//!
//! The hop pointer is 0 in the asker's manager, counts up along the way, and is one past the count in the answering agent.

use zerocopy::big_endian::U16;

use super::headers::PERMISSIVE_LID;
use crate::mad::{CommonHeader, DIRECTED_ROUTE};

layout! {
    /// The fields after the header are those of a directed route.
    pub(super) struct Packet[256] {
        0x00 => header: CommonHeader,
        /// These two are permissive where that end of the route is directed, and not routed by LID.
        0x20 => source_lid: U16,
        0x22 => destination_lid: U16,
        0x80 => initial_path: [u8; 64],
        0xc0 => return_path: [u8; 64],
    }
}

/// In the status.
pub(super) const RETURNING: u16 = 1 << 15;

#[derive(Debug, PartialEq)]
pub(super) enum Way {
    Wire,
    /// It is for this port itself.
    Here,
}

impl Packet {
    pub(super) fn is_directed(&self) -> bool {
        self.header.class == DIRECTED_ROUTE
    }

    fn is_returning(&self) -> bool {
        self.header.status.get() & RETURNING != 0
    }

    /// Says whether the route ends here, and if so notes the way back. The reply starts from the same hop.
    pub(super) fn ends_here(&mut self, port: u8) -> bool {
        let CommonHeader { hop_pointer, hop_count, .. } = self.header;
        let ends_here =
            !self.is_returning() && hop_pointer == hop_count && self.destination_lid == PERMISSIVE_LID;
        let hop = self.return_path.get_mut(usize::from(hop_pointer)).filter(|_| ends_here);
        hop.map(|hop| *hop = port).is_some()
    }

    /// Takes the last step to a manager on this port, and says whether there is one to take.
    pub(super) fn arrive(&mut self, port: u8) -> bool {
        if self.ends_here(port) {
            self.header.hop_pointer += 1;
            return true;
        }
        let is_back =
            self.is_returning() && self.header.hop_pointer <= u8::from(self.source_lid == PERMISSIVE_LID);
        self.header.hop_pointer = 0;
        is_back
    }

    /// Takes the first step from a manager on this port. `None` if the route does not start here.
    pub(super) fn depart(&mut self, port: u8) -> Option<Way> {
        let CommonHeader { hop_pointer, hop_count, .. } = self.header;
        let last_hop = *self.return_path.get(usize::from(hop_count))?;
        let (start, next, exit) = match self.is_returning() {
            false => (0, 1, self.initial_path[1]),
            true => (hop_count + 1, hop_count, last_hop),
        };
        let own_end = if self.is_returning() { self.destination_lid } else { self.source_lid };
        if own_end != PERMISSIVE_LID {
            return Some(Way::Wire);
        } else if hop_count == 0 {
            self.header.hop_pointer = self.is_returning().into();
            return Some(Way::Here);
        }
        self.header.hop_pointer = next;
        (hop_pointer == start && exit == port).then_some(Way::Wire)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    #[test]
    fn a_question_of_one_hop_goes_there_and_back_and_by_no_other_port() {
        let ends = PERMISSIVE_LID.into();
        let mut packet = Packet { source_lid: ends, destination_lid: ends, ..Packet::new_zeroed() };
        (packet.header.hop_count, packet.initial_path[1]) = (1, 1);
        assert_eq!({ packet }.depart(2), None);
        assert_eq!(
            (packet.depart(1), packet.arrive(2), packet.header.hop_pointer),
            (Some(Way::Wire), true, 2)
        );
        packet.header.status = RETURNING.into();
        assert_eq!({ packet }.depart(1), None);
        assert_eq!(
            (packet.depart(2), packet.arrive(1), packet.header.hop_pointer),
            (Some(Way::Wire), true, 0)
        );
        packet.header.hop_count = 64;
        assert_eq!(packet.depart(1), None);
    }
}
