//! The segments of work requests (Linux: `qp.h`, `srq.h`).

use super::Layout;

/// The service types of a QP's context.
pub mod service {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const RC: u8 = 0;
    pub const UC: u8 = 1;
    pub const UD: u8 = 3;
    pub const XRC: u8 = 6;
    pub const MLX: u8 = 7;
}

/// The opcodes of send WQEs.
pub mod opcode {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const NOP: u8 = 0x00;
    pub const SEND_WITH_INVALIDATE: u8 = 0x01;
    pub const WRITE: u8 = 0x08;
    pub const WRITE_WITH_IMMEDIATE: u8 = 0x09;
    pub const SEND: u8 = 0x0a;
    pub const SEND_WITH_IMMEDIATE: u8 = 0x0b;
    pub const LSO: u8 = 0x0e;
    pub const READ: u8 = 0x10;
    pub const COMPARE_SWAP: u8 = 0x11;
    pub const FETCH_ADD: u8 = 0x12;
    pub const MASKED_COMPARE_SWAP: u8 = 0x14;
    pub const MASKED_FETCH_ADD: u8 = 0x15;
    pub const BIND_WINDOW: u8 = 0x18;
    pub const FAST_REGISTER: u8 = 0x19;
    pub const LOCAL_INVALIDATE: u8 = 0x1b;
}

/// The key that ends a short scatter list.
pub const END_OF_LIST: u32 = 0x100;

layout! {
    /// The start of every send WQE. `SIZE_16` counts 16-byte units.
    control, 0x10 {
        OWNER = 0x00[31:31];
        NO_ERROR_COMPLETION = 0x00[29:29];
        BLUEFLAME_INDEX = 0x00[23:8] Number;
        LONG_LSO_HEADER = 0x00[6:6];
        OPCODE = 0x00[4:0];
        BLUEFLAME_QPN = 0x04[31:8] Number;
        FENCE = 0x04[6:6];
        SIZE_16 = 0x04[5:0];
        SRQN = 0x08[31:8] Number;
        STRONG_ORDER = 0x08[7:7];
        CHECKSUMS = 0x08[5:4];
        COMPLETION = 0x08[3:2];
        SOLICITED = 0x08[1:1];
        FORCE_LOOPBACK = 0x08[0:0];
        IMMEDIATE = 0x0c[31:0];
    }
}

layout! {
    /// What a raw Ethernet QP's control segment has in place of the BlueFlame QP number. So such a QP can
    /// use BlueFlame only if bits 7:6 of its number are clear.
    tagging, 0x10 {
        TAG = 0x04[31:16];
        INSERT = 0x04[14:14];
    }
}

layout! {
    /// The start of a large send. The headers for each of its packets follow.
    large_send, 0x04 {
        PACKET_PAYLOAD = 0x00[31:16];
        HEADER_BYTES = 0x00[15:0];
    }
}

layout! {
    /// The control segment on QP0 and QP1, whose packet headers software builds.
    mlx, 0x10 {
        OWNER = 0x00[31:31];
        OPCODE = 0x00[4:0];
        PRIORITY = 0x04[31:16];
        SIZE_16 = 0x04[5:0];
        VL15 = 0x08[17:17];
        KEEP_SOURCE_LID = 0x08[16:16];
        STATIC_RATE = 0x08[15:12];
        SL = 0x08[11:8];
        ICRC = 0x08[4:4];
        COMPLETION = 0x08[3:2];
        FORCE_LOOPBACK = 0x08[0:0];
        REMOTE_LID = 0x0c[31:16] Address;
    }
}

layout! {
    /// A datagram's destination.
    datagram, 0x30 {
        FORCE_LOOPBACK = 0x00[31:31];
        HAS_VLAN = 0x00[29:29];
        PORT = 0x00[25:24];
        PD = 0x00[23:0] Number;
        GRH = 0x04[23:23];
        PATH_BITS = 0x04[22:16];
        REMOTE_LID = 0x04[15:0] Address;
        GID_INDEX = 0x08[22:16];
        STATIC_RATE = 0x08[11:8];
        HOP_LIMIT = 0x08[7:0];
        SL = 0x0c[31:28];
        TRAFFIC_CLASS = 0x0c[27:20];
        FLOW_LABEL = 0x0c[19:0];
        REMOTE_GID = 0x10[127:0] Address;
        REMOTE_QPN = 0x20[23:0] Number;
        QKEY = 0x24[31:0];
        VLAN = 0x28[31:16];
        REMOTE_MAC = 0x28[47:0] Address;
    }
}

layout! {
    /// The far end of an RDMA or atomic operation.
    remote, 0x10 {
        ADDRESS = 0x00[63:0] Address;
        RKEY = 0x08[31:0] Number;
    }
}

layout! {
    /// An atomic operation's operands, and after them their masks if it has any.
    atomic, 0x10 {
        SWAP_OR_ADD = 0x00[63:0];
        COMPARE = 0x08[63:0];
    }
}

layout! {
    /// A fast registration.
    fast_register, 0x30 {
        ATOMIC = 0x00[31:31];
        REMOTE_WRITE = 0x00[30:30];
        REMOTE_READ = 0x00[29:29];
        LOCAL_WRITE = 0x00[28:28];
        LOCAL_READ = 0x00[27:27];
        KEY = 0x04[31:0] Number;
        PAGE_LIST = 0x08[63:0] Address;
        START = 0x10[63:0] Address;
        LENGTH = 0x18[63:0];
        OFFSET = 0x20[31:0];
        LOG_PAGE_SIZE = 0x24[31:0];
    }
}

layout! {
    /// The binding of a memory window, under the key `RKEY`, to a part of the region `LKEY`.
    bind, 0x20 {
        ATOMIC = 0x00[31:31];
        REMOTE_WRITE = 0x00[30:30];
        REMOTE_READ = 0x00[29:29];
        TYPE_2 = 0x04[31:31];
        ZERO_BASED = 0x04[30:30];
        RKEY = 0x08[31:0] Number;
        LKEY = 0x0c[31:0] Number;
        START = 0x10[63:0] Address;
        LENGTH = 0x18[63:0];
    }
}

layout! {
    /// A local invalidation.
    invalidate, 0x20 {
        KEY = 0x08[31:0] Number;
    }
}

layout! {
    /// A gather or scatter entry. With `INLINE` set, the data itself follows the first dword.
    data, 0x10 {
        INLINE = 0x00[31:31];
        BYTE_COUNT = 0x00[30:0];
        LKEY = 0x04[31:0] Number;
        ADDRESS = 0x08[63:0] Address;
    }
}

layout! {
    /// The start of an SRQ's WQE.
    link, 0x10 {
        NEXT = 0x00[15:0] Number;
    }
}

/// The segments of a send WQE that come before its data.
pub fn headers(service: u8, opcode: u8) -> &'static [&'static Layout] {
    static MLX: [&Layout; 1] = [&mlx::LAYOUT];
    static DATAGRAM: [&Layout; 2] = [&control::LAYOUT, &datagram::LAYOUT];
    static REMOTE: [&Layout; 4] = [&control::LAYOUT, &remote::LAYOUT, &atomic::LAYOUT, &atomic::LAYOUT];
    static REGISTER: [&Layout; 2] = [&control::LAYOUT, &fast_register::LAYOUT];
    static INVALIDATE: [&Layout; 2] = [&control::LAYOUT, &invalidate::LAYOUT];
    static BIND: [&Layout; 2] = [&control::LAYOUT, &bind::LAYOUT];
    match (service, opcode) {
        (_, opcode::NOP) => &REMOTE[..1],
        (service::MLX, _) => &MLX,
        (service::UD, _) => &DATAGRAM,
        (_, opcode::WRITE | opcode::WRITE_WITH_IMMEDIATE | opcode::READ) => &REMOTE[..2],
        (_, opcode::COMPARE_SWAP | opcode::FETCH_ADD) => &REMOTE[..3],
        (_, opcode::MASKED_COMPARE_SWAP | opcode::MASKED_FETCH_ADD) => &REMOTE,
        (_, opcode::FAST_REGISTER) => &REGISTER,
        (_, opcode::LOCAL_INVALIDATE) => &INVALIDATE,
        (_, opcode::BIND_WINDOW) => &BIND,
        _ => &REMOTE[..1],
    }
}

/// The offset and the bytes of each gather entry or piece of inline data, from `offset` on.
///
/// A piece of inline data that claims more than the WQE holds comes back short.
pub fn entries(wqe: &[u8], mut offset: usize) -> impl Iterator<Item = (usize, &[u8])> {
    std::iter::from_fn(move || {
        let start = offset;
        let rest = wqe.get(start..).filter(|rest| rest.len() >= data::SIZE)?;
        let len =
            if data::INLINE.is_set(rest) { 4 + data::BYTE_COUNT.get(rest) as usize } else { data::SIZE };
        offset += len.next_multiple_of(data::SIZE);
        Some((start, &rest[..len.min(rest.len())]))
    })
}
