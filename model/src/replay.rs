//! Running recorded commands again, with no driver and none of its memory.

use crate::firmware::Call;
use crate::hca::Hca;
use crate::layout::Field;
use crate::layout::boot::{dev_cap, query_port};
use crate::layout::command::{Command, Op, status};
use crate::layout::mad::{ATTRIBUTE_DATA, port_info, smp};
use crate::options::{Options, PortKind};
use crate::port::State;
use crate::qp::Qps;
use crate::rules::{Failure, Violation};

/// What varies between real cards, and decides which numbers and sizes a driver may choose.
const OWN_FIGURES: [Field; 14] = [
    dev_cap::LOG_RESERVED_QPS,
    dev_cap::LOG_RESERVED_SRQS,
    dev_cap::LOG_RESERVED_CQS,
    dev_cap::LOG_RESERVED_EQS,
    dev_cap::LOG_RESERVED_MTTS,
    dev_cap::LOG_RESERVED_MPTS,
    dev_cap::RESERVED_UARS,
    dev_cap::RESERVED_PDS,
    dev_cap::LOG_MAX_EQS,
    dev_cap::SYSTEM_EQS,
    dev_cap::FLAGS,
    dev_cap::SOFTWARE_CQ_INIT,
    dev_cap::CQE_STRIDE,
    dev_cap::EQE_STRIDE,
];

/// How the model ends a command.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verdict {
    /// Its status.
    pub status: u8,
    /// Its immediate output, if it has one.
    pub out_param: Option<u64>,
    /// Its output mailbox, if it has one.
    pub mailbox: Vec<u8>,
    /// The rule for which it was refused.
    pub violation: Option<Violation>,
    /// The rules that it broke without being refused.
    pub warnings: Vec<Violation>,
}

/// A card that takes commands from a trace. A trace has no MTTs and no rings, so the rules about those
/// are not checked, and no message moves.
#[allow(missing_debug_implementations, reason = "it is hidden")]
pub struct Replay {
    hca: Hca,
    qps: Qps,
}

impl Replay {
    /// A card that has just been reset.
    pub fn new(options: &Options) -> Replay {
        let mut hca = Hca::new(options, 0);
        hca.bus.blind = true;
        Replay { hca, qps: Qps::default() }
    }

    /// Any kind of reset.
    pub fn reset(&mut self) {
        self.hca.reset();
        self.qps = Qps::default();
    }

    /// Takes on what a recorded reply says of a port, before its command is run. Cables and subnet managers
    /// are not in a trace.
    pub fn follow_port(&mut self, opcode: u16, in_modifier: u32, input: &[u8], reply: &[u8]) {
        const GET: u64 = 0x01;
        const PORT_INFO: u64 = 0x15;
        let index = (in_modifier as usize & 0xff).wrapping_sub(1);
        let Some(port) = self.hca.node.ports.get_mut(index) else { return };
        let mut reply = reply.to_vec();
        reply.resize(smp::SIZE, 0);
        match Command::by_opcode(opcode).map(|command| command.op) {
            Some(Op::QueryPort) => {
                let is_up = query_port::LINK_UP.is_set(&reply);
                port.state = if is_up { port.state.max(State::Init) } else { State::Down };
                self.hca.options.ports[index] =
                    match [query_port::INFINIBAND, query_port::ETHERNET].map(|bit| bit.is_set(&reply)) {
                        [true, true] => Some(PortKind::Vpi),
                        [true, false] => Some(PortKind::InfiniBand),
                        [false, _] => Some(PortKind::Ethernet),
                    };
            }
            Some(Op::MadIfc) if smp::ATTRIBUTE.get(&reply) == PORT_INFO && smp::METHOD.get(input) == GET => {
                let info = &reply[ATTRIBUTE_DATA..];
                [port_info::LID, port_info::MANAGER_LID]
                    .iter()
                    .for_each(|field| field.copy(info, &mut port.info));
                let states = [State::Init, State::Armed, State::Active];
                let state = states.into_iter().find(|&state| state as u64 == port_info::STATE.get(info));
                port.state = state.unwrap_or(State::Down);
            }
            _ => {}
        }
    }

    /// Runs a command. `input` may lack the zeroes at its end.
    pub fn run(&mut self, opcode: u16, modifiers: (u8, u32), in_param: u64, input: &[u8]) -> Verdict {
        let (hca, (op_modifier, in_modifier)) = (&mut self.hca, modifiers);
        hca.node.ports.iter_mut().for_each(|port| port.changes.clear());
        let call = Call { opcode, op_modifier: op_modifier & 0xf, in_modifier, in_param, out_param: 0 };
        let outcome = call.input(hca).and_then(|mut mailbox| {
            mailbox.iter_mut().zip(input).for_each(|(into, from)| *into = *from);
            call.execute(hca, &mut self.qps, &mailbox)
        });
        let warnings = hca.log.violations.take();
        match outcome.map_err(|failure| failure.about(call)) {
            Ok(reply) => Verdict {
                status: status::OK,
                out_param: reply.immediate,
                mailbox: reply.mailbox,
                violation: None,
                warnings,
            },
            Err(failure) => Verdict {
                status: failure.status(),
                violation: if let Failure::Broke(_, violation) = failure { Some(*violation) } else { None },
                warnings,
                ..Verdict::default()
            },
        }
    }

    /// Takes on what the recorded card answered, so that the driver is judged by the figures that it was given.
    pub fn adopt(&mut self, opcode: u16, out_param: u64, mailbox: &[u8]) {
        let own = &mut self.hca.figures.capabilities;
        match Command::by_opcode(opcode).map(|command| command.op) {
            Some(Op::SetIcmSize) => self.hca.icm.auxiliary_pages = out_param,
            Some(Op::QueryDevCap) if dev_cap::RESERVED_UARS.is_set(mailbox) => {
                OWN_FIGURES.iter().for_each(|field| field.copy(mailbox, own));
            }
            _ => {}
        }
    }
}
