//! What firmware tells the driver unasked: warnings about heat and cables, and requests for GET_OP_REQ.

use std::collections::VecDeque;

use super::{Hca, Protocol};
use crate::layout::boot::{init_hca, op_request};
use crate::layout::queue::{cable_event, eqe, event, heat_event};
use crate::options::{Fault, Request};
use crate::packet::Frame;
use crate::rules::{self, Checked, require};

const THRESHOLD_CELSIUS: u16 = 105;
const OVERHEATED_CELSIUS: u16 = 112;

// The subtypes of a recoverable error.
const BAD_CABLE: u8 = 1;
const UNSUPPORTED_CABLE: u8 = 2;

/// The only type of request that Linux knows. A flag makes it a removal.
const ADD_TO_MCG: u16 = 0x26;
const UNKNOWN_TYPE: u16 = 0x7ff;
/// One of the reserved QPs, by which firmware passes frames to a BMC.
const FIRMWARE_QPN: u32 = 0x21;
/// Port 1's Ethernet broadcasts, as the multicast table names them.
const FIRMWARE_GROUP: [u8; 16] = (1 << 80 | Frame::BROADCAST as u128).to_be_bytes();

/// Firmware's requests since INIT_HCA.
#[derive(Default)]
pub(crate) struct Requests {
    pub waiting: VecDeque<Request>,
    /// The driver has read the first that waits.
    is_fetched: bool,
    pub done: usize,
    pub refused: usize,
}

impl Hca {
    /// Whether the driver has asked for the event that announces this fault.
    pub fn can_announce(&self, fault: Fault) -> bool {
        match fault {
            Fault::Overheat => self.is_mapped(event::FATAL_WARNING),
            Fault::Request(_) => self.is_mapped(event::OP_REQUIRED),
            Fault::BadCable(_) | Fault::UnsupportedCable => {
                self.is_mapped(event::RECOVERABLE_ERROR)
                    && self.objects.profile.get(init_hca::RECOVERABLE_ERROR_EVENT) != 0
            }
            _ => false,
        }
    }

    pub fn announce(&mut self, fault: Fault) {
        let entry = match fault {
            Fault::Overheat => {
                let mut entry = self.eqe(event::FATAL_WARNING);
                heat_event::TEMPERATURE.set(&mut entry, OVERHEATED_CELSIUS);
                heat_event::THRESHOLD.set(&mut entry, THRESHOLD_CELSIUS);
                entry
            }
            Fault::BadCable(port) => {
                let mut entry = self.eqe(event::RECOVERABLE_ERROR);
                eqe::SUBTYPE.set(&mut entry, BAD_CABLE);
                cable_event::PORT.set(&mut entry, port);
                entry
            }
            // Linux reads no port from this one, so it is junk.
            Fault::UnsupportedCable => {
                let mut entry = self.eqe(event::RECOVERABLE_ERROR);
                eqe::SUBTYPE.set(&mut entry, UNSUPPORTED_CABLE);
                entry
            }
            Fault::Request(request) => {
                self.objects.requests.waiting.push_back(request);
                self.eqe(event::OP_REQUIRED)
            }
            _ => return,
        };
        self.raise(entry);
    }

    /// GET_OP_REQ with op modifier 0: the oldest request, until it is acknowledged.
    pub fn fetch_request(&mut self) -> Checked<Vec<u8>> {
        let requests = &mut self.objects.requests;
        // A trace has no events, so a replay believes that there was one.
        let oldest = requests.waiting.front().copied().or(self.bus.blind.then_some(Request::Join));
        let request =
            oldest.ok_or_else(|| rules::COMMAND_ORDER.broken("no event has announced a request"))?;
        requests.is_fetched = true;
        let token = 0x1201 + (requests.done + requests.refused) as u64;
        let mut reply = self.blank(&op_request::LAYOUT);
        for (field, value) in [
            (op_request::TOKEN, token),
            (op_request::TYPE, if request == Request::Unknown { UNKNOWN_TYPE } else { ADD_TO_MCG }.into()),
            (op_request::PROTOCOL, Protocol::Ethernet as u64),
            (op_request::REMOVE, (request == Request::Leave).into()),
            (op_request::MEMBER_COUNT, 1),
            (op_request::FIRST_MEMBER, FIRMWARE_QPN.into()),
        ] {
            field.set(&mut reply, value);
        }
        op_request::GID.set_run(&mut reply, &FIRMWARE_GROUP);
        Ok(reply)
    }

    /// GET_OP_REQ with op modifier 1. The low half of the in modifier is 0 for success. The high half is
    /// meant for the token, but Linux on a little-endian host shifts that out, so firmware cannot need it.
    pub fn acknowledge_request(&mut self, in_modifier: u32) -> Checked<()> {
        let requests = &mut self.objects.requests;
        require!(std::mem::take(&mut requests.is_fetched), COMMAND_ORDER, "no request has been read");
        requests.waiting.pop_front();
        *(if in_modifier as u16 == 0 { &mut requests.done } else { &mut requests.refused }) += 1;
        Ok(())
    }

    /// Whether the multicast table has firmware's QP in the group that it asks for.
    pub fn firmware_has_joined(&self) -> bool {
        !self.objects.profile.mailbox.is_empty()
            && self.group(&FIRMWARE_GROUP, Protocol::Ethernet).iter().any(|member| member.qpn == FIRMWARE_QPN)
    }
}
