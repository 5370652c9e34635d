//! Management datagrams and packet headers, from the InfiniBand specification.

layout! {
    /// A subnet management packet. Other classes share its first 24 bytes.
    smp, 0x100 {
        BASE_VERSION = 0x00[31:24];
        CLASS = 0x00[23:16];
        CLASS_VERSION = 0x00[15:8];
        METHOD = 0x00[7:0];
        RETURNING = 0x04[31:31];
        STATUS = 0x04[30:16];
        HOP_POINTER = 0x04[15:8];
        HOP_COUNT = 0x04[7:0];
        TRANSACTION = 0x08[63:0] Number;
        ATTRIBUTE = 0x10[31:16];
        MODIFIER = 0x14[31:0];
        MKEY = 0x18[63:0];
        SOURCE_LID = 0x20[31:16];
        DESTINATION_LID = 0x20[15:0];
        DATA = 0x40[511:0];
        INITIAL_PATH = 0x80[511:0];
        RETURN_PATH = 0xc0[511:0];
    }
}

/// Where an attribute starts in a subnet or performance management packet.
pub const ATTRIBUTE_DATA: usize = 0x40;

layout! {
    /// The mailbox of MAD_IFC: the packet, then how it arrived.
    mad_ifc, 0x200, "" = smp at 0x00 {
        QPN = 0x100[31:0] Number;
        REMOTE_QPN = 0x108[31:0] Number;
        SL = 0x10c[31:28];
        HAS_GRH = 0x10c[23:23];
        PATH_BITS = 0x10c[22:16];
        PKEY_INDEX = 0x110[15:0];
        GRH = 0x140[319:0];
    }
}

layout! {
    /// The NodeInfo attribute.
    node_info, 0x40 {
        BASE_VERSION = 0x00[31:24];
        CLASS_VERSION = 0x00[23:16];
        NODE_TYPE = 0x00[15:8];
        PORTS = 0x00[7:0];
        SYSTEM_GUID = 0x04[63:0];
        NODE_GUID = 0x0c[63:0];
        PORT_GUID = 0x14[63:0];
        PKEYS = 0x1c[31:16];
        DEVICE_ID = 0x1c[15:0];
        REVISION = 0x20[31:0];
        LOCAL_PORT = 0x24[31:24];
        VENDOR = 0x24[23:0];
    }
}

layout! {
    /// The PortInfo attribute.
    port_info, 0x40 {
        MKEY = 0x00[63:0];
        GID_PREFIX = 0x08[63:0];
        LID = 0x10[31:16];
        MANAGER_LID = 0x10[15:0];
        CAPABILITY_MASK = 0x14[31:0];
        MKEY_LEASE = 0x18[15:0];
        LOCAL_PORT = 0x1c[31:24];
        WIDTHS_ENABLED = 0x1c[23:16];
        WIDTHS_SUPPORTED = 0x1c[15:8];
        WIDTH = 0x1c[7:0];
        SPEEDS_SUPPORTED = 0x20[31:28];
        STATE = 0x20[27:24];
        PHYSICAL_STATE = 0x20[23:20];
        DOWN_DEFAULT_STATE = 0x20[19:16];
        MKEY_PROTECTION = 0x20[15:14];
        LMC = 0x20[10:8];
        SPEED = 0x20[7:4];
        SPEEDS_ENABLED = 0x20[3:0];
        NEIGHBOUR_MTU = 0x24[31:28];
        MANAGER_SL = 0x24[27:24];
        VL_CAP = 0x24[23:20];
        VL_HIGH_LIMIT = 0x24[15:8];
        ARBITRATION_HIGH_CAP = 0x24[7:0];
        ARBITRATION_LOW_CAP = 0x28[31:24];
        MTU_CAP = 0x28[19:16];
        OPERATIONAL_VLS = 0x28[7:4];
        MKEY_VIOLATIONS = 0x2c[31:16];
        PKEY_VIOLATIONS = 0x2c[15:0];
        QKEY_VIOLATIONS = 0x30[31:16];
        GUID_CAP = 0x30[15:8];
        CLIENT_REREGISTER = 0x30[7:7];
        SUBNET_TIMEOUT = 0x30[4:0];
        RESPONSE_TIME = 0x34[28:24];
        ERROR_THRESHOLDS = 0x34[23:16];
        EXTENDED_SPEED = 0x3c[15:12];
        EXTENDED_SPEEDS_SUPPORTED = 0x3c[11:8];
        EXTENDED_SPEEDS_ENABLED = 0x3c[4:0];
    }
}

layout! {
    /// The ClassPortInfo attribute.
    class_port_info, 0x48 {
        BASE_VERSION = 0x00[31:24];
        CLASS_VERSION = 0x00[23:16];
        EXTENDED_COUNTERS = 0x00[9:9];
        RESPONSE_TIME = 0x04[4:0];
    }
}

layout! {
    /// The PortCounters attribute. Data counts dwords.
    port_counters, 0x2c {
        PORT = 0x00[23:16];
        SELECT = 0x00[15:0];
        LINK_DOWNED = 0x04[7:0];
        SEND_DISCARDS = 0x0c[15:0];
        SENT_DATA = 0x18[31:0];
        RECEIVED_DATA = 0x1c[31:0];
        SENT_PACKETS = 0x20[31:0];
        RECEIVED_PACKETS = 0x24[31:0];
    }
}

layout! {
    /// The PortCountersExtended attribute.
    extended_counters, 0x48 {
        PORT = 0x00[23:16];
        SELECT = 0x00[15:0];
        SENT_DATA = 0x08[63:0];
        RECEIVED_DATA = 0x10[63:0];
        SENT_PACKETS = 0x18[63:0];
        RECEIVED_PACKETS = 0x20[63:0];
        SENT_UNICAST = 0x28[63:0];
        RECEIVED_UNICAST = 0x30[63:0];
        SENT_MULTICAST = 0x38[63:0];
        RECEIVED_MULTICAST = 0x40[63:0];
    }
}

layout! {
    /// The local route header. The length counts dwords up to the end of the ICRC.
    lrh, 0x08 {
        VL = 0x00[31:28];
        SL = 0x00[23:20];
        NEXT_HEADER = 0x00[17:16];
        DESTINATION_LID = 0x00[15:0];
        LENGTH = 0x04[26:16];
        SOURCE_LID = 0x04[15:0];
    }
}

layout! {
    /// The global route header.
    grh, 0x28 {
        VERSION = 0x00[31:28];
        TRAFFIC_CLASS = 0x00[27:20];
        FLOW_LABEL = 0x00[19:0];
        LENGTH = 0x04[31:16];
        NEXT_HEADER = 0x04[15:8];
        HOP_LIMIT = 0x04[7:0];
        SOURCE_GID = 0x08[127:0];
        DESTINATION_GID = 0x18[127:0];
    }
}

layout! {
    /// The base transport header.
    bth, 0x0c {
        OPCODE = 0x00[31:24];
        SOLICITED = 0x00[23:23];
        MIGRATED = 0x00[22:22];
        PAD = 0x00[21:20];
        PKEY = 0x00[15:0];
        VARIANT = 0x04[31:24];
        DESTINATION_QPN = 0x04[23:0];
        WANTS_ACK = 0x08[31:31];
        PSN = 0x08[23:0];
    }
}

layout! {
    /// The base transport header and the datagram header that follows it.
    ud_header, 0x14 {
        OPCODE = 0x00[31:24];
        SOLICITED = 0x00[23:23];
        PAD = 0x00[21:20];
        PKEY = 0x00[15:0];
        DESTINATION_QPN = 0x04[23:0];
        PSN = 0x08[23:0];
        QKEY = 0x0c[31:0];
        SOURCE_QPN = 0x10[23:0];
    }
}

layout! {
    /// A request for a path, and its answer, from the start of the packet.
    path_record, 0x100 {
        GIVES_PKEY = 0x34[13:13];
        DESTINATION = 0x40[127:0];
        SOURCE = 0x50[127:0];
        DESTINATION_LID = 0x60[31:16];
        SOURCE_LID = 0x60[15:0];
        PKEY = 0x68[15:0];
        MTU = 0x6c[13:8];
        RATE = 0x6c[5:0];
        PACKET_LIFE = 0x70[29:24];
    }
}

layout! {
    /// A request to join or leave a multicast group, and its answer, from the start of the packet.
    member_record, 0x100 {
        GIVES_QKEY = 0x34[2:2];
        GROUP = 0x38[127:0];
        PORT = 0x48[127:0];
        QKEY = 0x58[31:0];
        LID = 0x5c[31:16];
        MTU = 0x5c[13:8];
        PKEY = 0x60[31:16];
        RATE = 0x60[13:8];
        ROLES = 0x68[27:24];
    }
}
