//! What a field's value means, where a number is not enough.

use mlx4_model::layout::command::Command;
use mlx4_vfio::{Features, Syndrome};

use super::service_name;

const QP_STATES: [&str; 8] = ["RESET", "INIT", "RTR", "RTS", "SQE", "SQD", "ERR", "SQ_DRAINING"];
const PORT_STATES: [&str; 5] = ["no change", "DOWN", "INIT", "ARMED", "ACTIVE"];
const RECEIVES: [&str; 4] =
    ["RDMA write with immediate", "receive", "receive with immediate", "receive with invalidate"];
const REQUESTS: [(u64, &str); 17] = [
    (0x00, "NOP"),
    (0x01, "send with invalidate"),
    (0x08, "RDMA write"),
    (0x09, "RDMA write with immediate"),
    (0x0a, "send"),
    (0x0b, "send with immediate"),
    (0x0e, "segmentation offload"),
    (0x10, "RDMA read"),
    (0x11, "compare and swap"),
    (0x12, "fetch and add"),
    (0x14, "masked compare and swap"),
    (0x15, "masked fetch and add"),
    (0x16, "resize marker"),
    (0x18, "bind window"),
    (0x19, "fast registration"),
    (0x1b, "local invalidation"),
    (CQE_ERROR, "error"),
];
const EVENTS: [(u64, &str); 15] = [
    (0x00, "completion"),
    (0x01, "path migrated"),
    (0x02, "communication established"),
    (0x03, "send queue drained"),
    (0x04, "CQ error"),
    (0x05, "QP fatal error"),
    (0x08, "card fatal error"),
    (0x09, "port change"),
    (0x0a, "command done"),
    (0x10, "QP invalid request"),
    (0x11, "QP access error"),
    (0x12, "SRQ fatal error"),
    (0x13, "last WQE reached"),
    (0x14, "SRQ limit"),
    (0x1d, "port management change"),
];
const CQE_ERROR: u64 = 0x1e;
pub const XRC_TARGET_BIT: u64 = 1 << 23;
pub const LEFT_THE_BUS: &str = "every bit is 1, which is what a read gives when nothing answers: the card has left \
    the bus. Look for PCIe errors earlier in the kernel's log, and check its slot, power and cooling";

/// The firmware's verdict on a command.
pub fn status(code: u64) -> &'static str {
    match code {
        0x00 => "ok",
        0x01 => "internal error",
        0x02 => "unknown command",
        0x03 => "bad parameter",
        0x04 => "bad system state",
        0x05 => "reserved or missing object",
        0x06 => "object busy",
        0x08 => "beyond the card's limits",
        0x09 => "bad object state",
        0x0a => "index out of range",
        0x0b => "corrupt firmware image",
        0x0c => "context memory error",
        0x10 => "bad QP state",
        0x20 => "bad segment",
        0x21 => "region has windows",
        0x22 => "no local memory",
        0x30 => "bad management packet",
        0x40 => "bad size",
        0x50 => "needs a multi-function device",
        _ => "unknown status",
    }
}

/// The opcode of a send WQE, or of its completion.
pub fn request(opcode: u64) -> Option<&'static str> {
    REQUESTS.iter().find(|(code, _)| *code == opcode).map(|(_, name)| *name)
}

pub fn size(bytes: u128) -> String {
    let units = ["bytes", "KiB", "MiB", "GiB", "TiB", "PiB"];
    let step = (bytes.trailing_zeros() as usize / 10).min(units.len() - 1) * usize::from(bytes != 0);
    format!("{} {}", bytes >> (10 * step), units[step])
}

/// `other` gives another field of the same structure.
pub fn of(structure: &str, field: &str, value: u64, other: &dyn Fn(&str) -> u64) -> Option<String> {
    let named =
        |table: &[(u64, &str)]| table.iter().find(|(code, _)| *code == value).map(|(_, name)| (*name).into());
    let nth = |table: &[&str]| table.get(value as usize).map(|name| (*name).into());
    let power = |shift: u64| 1_u128.checked_shl((value + shift) as u32);
    let is_receive = || other("is_send") == 0;
    let is_xrc = || is_receive() && other("qpn") & XRC_TARGET_BIT != 0;
    match (structure, field) {
        ("cqe", "opcode") if is_receive() && value < 4 => nth(&RECEIVES),
        ("cqe" | "control" | "mlx", "opcode") => Some(request(value).unwrap_or("not one of mlx4's").into()),
        ("cqe", "is_send") => nth(&["a receive", "a send"]),
        ("cq_error_event", "syndrome") => {
            Some(if value == 1 { "overrun" } else { "access violation" }.into())
        }
        ("hcr" | "command_event", "status") if value != 0 => Some(status(value).into()),
        ("cqe", "syndrome") if other("opcode") == CQE_ERROR => {
            Some(Syndrome::from_code(value as u8).to_string())
        }
        ("cqe", "syndrome" | "vendor_syndrome") if other("opcode") != CQE_ERROR => {
            Some("valid only after an error".into())
        }
        ("cqe", "qpn") if is_xrc() => Some("bit 23: an XRC target".into()),
        ("cqe", "remote_qpn_or_srqn") if is_xrc() => Some("the SRQ that took it".into()),
        ("cqe", "grh" | "path_bits" | "sl" | "remote_lid") if is_xrc() => Some("reserved on XRC".into()),
        ("eqe", "type") => named(&EVENTS),
        ("hcr" | "command_event", "opcode") => {
            Command::by_opcode(value as u16).map(|command| command.name.into())
        }
        ("qpc" | "modify_qp", "state") => nth(&QP_STATES),
        ("qpc" | "modify_qp", "service") => Some(service_name(value as u8)),
        ("qpc" | "modify_qp", "log_rq_size" | "log_rq_stride") if other("log_rq_size") == 0x1f => {
            Some("no receive ring".into())
        }
        ("error_buffer", _) if value == u64::from(u32::MAX) => {
            Some("all ones: the card had left the bus".into())
        }
        ("error_buffer", "firmware") if value != 0 => {
            Some(format!("probably {}.{}.{}", value >> 28, value >> 16 & 0xfff, value & 0xffff))
        }
        ("port_info", "state") => nth(&PORT_STATES),
        (_, "mtu" | "neighbour_mtu" | "mtu_cap" | "ib_mtu") if (1..=5).contains(&value) => power(7).map(size),
        ("dev_cap", "flags") => {
            let known = Features::from_bits_truncate(value);
            Some(known.iter_names().map(|(name, _)| name).collect::<Vec<_>>().join(" "))
        }
        ("dev_cap", "max_icm_size") => Some(size(value.into())),
        ("dev_cap", "log_uar_mib") => power(20).map(size),
        ("dev_cap", "log_min_page_size" | "log_max_message" | "log_blueflame_size") => power(0).map(size),
        ("query_fw", "pages") => Some(size(u128::from(value) << 12)),
        ("mpt" | "fast_register", "log_page_size") => power(0).map(size),
        (_, "log_page_size" | "log_uar_page_size") => power(12).map(size),
        (_, "log_stride" | "log_sq_stride" | "log_rq_stride") => power(4).map(size),
        (_, "size_16") => Some(size(u128::from(value) * 16)),
        ("init_hca", "log_eqs") if value == 0x1f => Some("use system_eqs".into()),
        ("init_hca", "log_cache_line") => power(4).map(size),
        ("init_hca", "log_eqe_stride" | "log_cqe_stride") => None,
        _ if field.starts_with("log_") => power(0).map(|count| count.to_string()),
        _ => None,
    }
}
