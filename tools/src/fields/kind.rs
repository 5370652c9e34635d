//! The structures that can be decoded, by the names that users give them.

use mlx4_model::layout::mad::{self, ATTRIBUTE_DATA};
use mlx4_model::layout::{Layout, boot, command, context, queue};

use crate::fields::{self, Value};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Kind {
    /// A completion, of 32 or 64 bytes
    Cqe,
    /// An event, of 32 or 64 bytes
    Eqe,
    /// A send WQE; see --service
    #[value(alias = "wqe")]
    SendWqe,
    /// A WQE of a QP's own receive queue
    ReceiveWqe,
    /// A WQE of an SRQ
    SrqWqe,
    /// The mailbox of a QP command, or the 248 bytes of its context
    #[value(alias = "qpc")]
    Qp,
    /// A CQ's context
    #[value(alias = "cqc")]
    Cq,
    /// An SRQ's context
    #[value(alias = "srqc")]
    Srq,
    /// An EQ's context
    #[value(alias = "eqc")]
    Eq,
    /// A region's entry
    Mpt,
    /// The reply to QUERY_DEV_CAP
    DevCap,
    /// The reply to QUERY_FW
    QueryFw,
    /// The reply to QUERY_PORT
    QueryPort,
    /// The mailbox of INIT_HCA
    InitHca,
    /// The command register
    Hcr,
    /// The firmware's error buffer
    #[value(alias = "catas")]
    ErrorBuffer,
    /// A subnet management packet
    Smp,
    /// PortInfo, alone or in its packet
    PortInfo,
    /// PortCounters, alone or in its packet
    PortCounters,
    /// The reply to QUERY_IF_STAT
    Traffic,
    /// The reply to DIAG_RPRT
    TransportCounters,
}

impl Kind {
    pub fn name(self) -> String {
        clap::ValueEnum::to_possible_value(&self).map(|value| value.get_name().into()).unwrap_or_default()
    }

    /// WQEs have none, since they are made of segments.
    pub fn layout(self) -> Option<&'static Layout> {
        Some(match self {
            Self::SendWqe | Self::ReceiveWqe | Self::SrqWqe => return None,
            Self::Cqe => &queue::cqe::LAYOUT,
            Self::Eqe => &queue::eqe::LAYOUT,
            Self::Qp => &context::modify_qp::LAYOUT,
            Self::Cq => &context::cqc::LAYOUT,
            Self::Srq => &context::srqc::LAYOUT,
            Self::Eq => &context::eqc::LAYOUT,
            Self::Mpt => &context::mpt::LAYOUT,
            Self::DevCap => &boot::dev_cap::LAYOUT,
            Self::QueryFw => &boot::query_fw::LAYOUT,
            Self::QueryPort => &boot::query_port::LAYOUT,
            Self::InitHca => &boot::init_hca::LAYOUT,
            Self::Hcr => &command::hcr::LAYOUT,
            Self::ErrorBuffer => &boot::error_buffer::LAYOUT,
            Self::Smp => &mad::smp::LAYOUT,
            Self::PortInfo => &mad::port_info::LAYOUT,
            Self::PortCounters => &mad::port_counters::LAYOUT,
            Self::Traffic => &boot::if_stat::LAYOUT,
            Self::TransportCounters => &boot::diagnostics::LAYOUT,
        })
    }

    /// The structure that `bytes` are or hold, and its bytes.
    pub fn locate(self, bytes: &[u8]) -> Option<(&'static Layout, &[u8])> {
        let layout = self.layout()?;
        Some(match (self, bytes.len()) {
            (Self::Qp, context::qpc::SIZE) => (&context::qpc::LAYOUT, bytes),
            (Self::PortInfo | Self::PortCounters, mad::smp::SIZE) => {
                (layout, &bytes[ATTRIBUTE_DATA..][..layout.size])
            }
            _ => (layout, bytes),
        })
    }

    pub fn fields(self, service: u8, bytes: &[u8]) -> Vec<Value> {
        match (self, self.locate(bytes)) {
            (Self::Eqe, _) => fields::event(bytes),
            (_, Some((layout, bytes))) => fields::structure("", layout, bytes),
            (Self::SendWqe, None) => fields::send(service, bytes),
            (_, None) => fields::receive(self == Self::SrqWqe, bytes),
        }
    }
}
