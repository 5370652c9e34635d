//! What only Ethernet ports use (Linux: `port.c`, `en_port.h`, `qp.h`).

use super::Layout;

/// What SET_PORT sets, by bits 15:8 of its in modifier.
pub mod table {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const GENERAL: u8 = 0x0;
    pub const MACS: u8 = 0x2;
    pub const VLANS: u8 = 0x3;
    pub const GIDS: u8 = 0x5;
    pub const ROCE_ADDRESSES: u8 = 0xd;
}

/// The mailbox of SET_PORT for an Ethernet port.
pub(super) fn set_port(in_modifier: u32) -> &'static Layout {
    match (in_modifier >> 8) as u8 {
        table::MACS => &mac_table::LAYOUT,
        table::VLANS => &vlan_table::LAYOUT,
        table::GIDS => &gid_table::LAYOUT,
        table::ROCE_ADDRESSES => &roce_table::LAYOUT,
        _ => &port_general::LAYOUT,
    }
}

layout! {
    /// An Ethernet port's settings. Each has a bit that says whether to change it.
    port_general, 0x24 {
        SET_USER_MAC = 0x00[14:14];
        SET_USER_MTU = 0x00[13:13];
        SET_ROCE_MODE = 0x00[4:4];
        SET_SEND_PAUSE = 0x00[2:2];
        SET_RECEIVE_PAUSE = 0x00[1:1];
        SET_MTU = 0x00[0:0];
        ROCE_MODE = 0x04[30:28];
        MTU = 0x04[15:0];
        SEND_PAUSE = 0x08[31:31];
        SEND_PRIORITY_PAUSE = 0x08[23:16];
        RECEIVE_PAUSE = 0x0c[31:31];
        RECEIVE_PRIORITY_PAUSE = 0x0c[23:16];
        USER_MTU = 0x18[15:0];
        USER_MAC = 0x1c[47:0] Address;
    }
}

layout! {
    /// 128 entries of 8 bytes: bit 63 for a valid one, and the MAC.
    mac_table, 0x400 {
        MACS = 0x00[8191:0] Address;
    }
}

layout! {
    /// 128 entries of 4 bytes: bit 31 for a valid one, and the VLAN.
    vlan_table, 0x200 {
        VLANS = 0x00[4095:0];
    }
}

layout! {
    /// 128 GIDs, on a card with only version 1 of RoCE.
    gid_table, 0x800 {
        GIDS = 0x00[16383:0] Address;
    }
}

layout! {
    /// 128 of `roce_address`.
    roce_table, 0x1000 {
        ADDRESSES = 0x00[32767:0] Address;
    }
}

layout! {
    /// A GID, and how its packets look. Version 1 is coded as 0.
    roce_address, 0x20 {
        GID = 0x00[127:0] Address;
        IPV6 = 0x18[15:8];
        VERSION = 0x18[7:0];
    }
}

layout! {
    /// The mailbox of SET_VLAN_FLTR: one bit for each VLAN, with VLAN 0 last.
    vlan_filter, 0x200 {
        VLANS = 0x00[4095:0];
    }
}

layout! {
    /// The reply to DUMP_ETH_STATS. The counts for each priority and size lie between these.
    ethernet_stats, 0xbb0 {
        RECEIVED_MULTICAST = 0x358[63:0];
        RECEIVED_BYTES = 0x478[63:0];
        RECEIVED_FRAMES = 0x540[63:0];
        SENT_MULTICAST = 0x948[63:0];
        SENT_BYTES = 0xa78[63:0];
        SENT_FRAMES = 0xb58[63:0];
        SEND_DISCARDS = 0xba8[31:0];
    }
}

layout! {
    /// What a QP that only spreads frames over others has in place of its alternate path.
    rss, 0x74 {
        LOG_QPS = 0x3c[27:24];
        FIRST_QPN = 0x3c[23:0] Number;
        DEFAULT_QPN = 0x40[23:0] Number;
        HASH = 0x44[15:0];
        KEY = 0x48[319:0];
        FIRST_UDP_QPN = 0x70[23:0] Number;
    }
}

layout! {
    /// What a completion on an Ethernet port has in place of the SL and the LID.
    cqe_ethernet, 0x20 {
        FLAGS = 0x00[31:24];
        TAG = 0x0c[31:16];
        SOURCE_MAC = 0x0c[47:0] Address;
    }
}
