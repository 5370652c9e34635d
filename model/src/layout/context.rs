//! The contexts of the card's objects (Linux: `mlx4.h`, `include/linux/mlx4/qp.h`).

layout! {
    /// An event queue.
    eqc, 0x40 {
        STATUS = 0x00[31:28];
        COALESCE = 0x00[18:18];
        IGNORE_OVERRUN = 0x00[17:17];
        STATE = 0x00[11:8];
        PAGE_OFFSET = 0x08[11:5] Address;
        LOG_SIZE = 0x0c[28:24];
        PERIOD = 0x10[31:16];
        MAX_COUNT = 0x10[15:0];
        VECTOR = 0x14[9:0] Number;
        LOG_PAGE_SIZE = 0x18[29:24];
        MTT_ADDRESS = 0x18[39:0] Address;
        CONSUMER_INDEX = 0x28[23:0];
        PRODUCER_INDEX = 0x2c[23:0];
    }
}

layout! {
    /// A completion queue.
    cqc, 0x40 {
        STATUS = 0x00[31:28];
        TIMESTAMPS = 0x00[19:19];
        COLLAPSED = 0x00[18:18];
        IGNORE_OVERRUN = 0x00[17:17];
        STATE = 0x00[11:8];
        PAGE_OFFSET = 0x08[11:5] Address;
        LOG_SIZE = 0x0c[28:24];
        UAR = 0x0c[23:0] Number;
        PERIOD = 0x10[31:16];
        MAX_COUNT = 0x10[15:0];
        EQN = 0x14[7:0] Number;
        LOG_PAGE_SIZE = 0x18[29:24];
        MTT_ADDRESS = 0x18[39:0] Address;
        LAST_NOTIFIED_INDEX = 0x20[23:0];
        SOLICITED_INDEX = 0x24[23:0];
        CONSUMER_INDEX = 0x28[23:0];
        PRODUCER_INDEX = 0x2c[23:0];
        DOORBELL_RECORD = 0x38[63:0] Address;
    }
}

layout! {
    /// A shared receive queue.
    srqc, 0x30 {
        STATE = 0x00[31:28];
        LOG_SIZE = 0x00[27:24];
        SRQN = 0x00[23:0] Number;
        LOG_STRIDE = 0x04[26:24];
        XRCD = 0x04[15:0] Number;
        PAGE_OFFSET = 0x08[31:26] Address;
        CQN = 0x08[23:0] Number;
        LOG_PAGE_SIZE = 0x10[29:24];
        MTT_ADDRESS = 0x10[39:0] Address;
        PD = 0x18[23:0] Number;
        LIMIT = 0x1c[31:16];
        WQE_COUNT = 0x1c[15:0];
        WQE_COUNTER = 0x20[15:0];
        DOORBELL_RECORD = 0x28[63:0] Address;
    }
}

layout! {
    /// A memory region. `KEY` holds the key rotated right by 8 bits.
    mpt, 0x40 {
        STATUS = 0x00[31:28];
        MIO = 0x00[17:17];
        BIND = 0x00[15:15];
        ATOMIC = 0x00[14:14];
        REMOTE_WRITE = 0x00[13:13];
        REMOTE_READ = 0x00[12:12];
        LOCAL_WRITE = 0x00[11:11];
        LOCAL_READ = 0x00[10:10];
        PHYSICAL = 0x00[9:9];
        REGION = 0x00[8:8];
        QPN = 0x04[31:8] Number;
        BOUND_TO_QP = 0x04[7:7];
        KEY = 0x08[31:0] Number;
        REMOTE_ACCESS = 0x0c[28:28];
        FAST_REGISTER = 0x0c[27:27];
        INVALIDATE = 0x0c[25:25];
        REMOTE_INVALIDATE = 0x0c[24:24];
        PD = 0x0c[23:0] Number;
        START = 0x10[63:0] Address;
        LENGTH = 0x18[63:0];
        LKEY = 0x20[31:0] Number;
        WINDOWS = 0x24[23:0];
        WHOLE_SPACE = 0x28[22:22];
        MTT_REPEAT = 0x28[3:0];
        MTT_ADDRESS = 0x2c[39:0] Address;
        MTT_COUNT = 0x34[31:0];
        LOG_PAGE_SIZE = 0x38[20:0];
        FIRST_BYTE_OFFSET = 0x3c[20:0];
    }
}

layout! {
    /// A QP's address path.
    path, 0x2c {
        FORCE_LOOPBACK = 0x00[31:31];
        HAS_VLAN = 0x00[30:30];
        ETHERNET_FLAGS = 0x00[29:16];
        DISABLE_PKEY_CHECK = 0x00[14:14];
        PKEY_INDEX = 0x00[6:0];
        COUNTER = 0x04[31:24] Number;
        GRH = 0x04[23:23];
        PATH_BITS = 0x04[22:16];
        REMOTE_LID = 0x04[15:0] Address;
        ACK_TIMEOUT = 0x08[31:27];
        LINK_TYPE = 0x08[26:24];
        GID_INDEX = 0x08[23:16];
        STATIC_RATE = 0x08[15:8];
        HOP_LIMIT = 0x08[7:0];
        TRAFFIC_CLASS = 0x0c[27:20];
        FLOW_LABEL = 0x0c[19:0];
        REMOTE_GID = 0x10[127:0] Address;
        SCHEDULE_HIGH = 0x20[31:31];
        PORT = 0x20[30:30];
        SL = 0x20[29:26];
        SCHEDULE_LOW = 0x20[25:24];
        VLAN_INDEX = 0x20[22:16];
        ETHERNET_CONTROLS = 0x20[15:0];
        REMOTE_MAC = 0x24[47:0] Address;
    }
}

/// Where the primary path starts in a QP's context.
pub const PRIMARY_PATH: usize = 0x18;
/// Where a QP's context starts in its mailbox.
pub const QP_CONTEXT: usize = 8;

layout! {
    /// A queue pair.
    qpc, 0xf8, "path." = path at 0x18, "alternate." = path at 0x44 {
        STATE = 0x00[31:28];
        SERVICE = 0x00[23:16];
        RSS = 0x00[13:13];
        MIGRATION = 0x00[12:11];
        PD = 0x04[23:0] Number;
        MTU = 0x08[31:29];
        LOG_MAX_MESSAGE = 0x08[28:24];
        LOG_RQ_SIZE = 0x08[23:19];
        LOG_RQ_STRIDE = 0x08[18:16];
        SQ_NO_PREFETCH = 0x08[15:15];
        LOG_SQ_SIZE = 0x08[14:11];
        LOG_SQ_STRIDE = 0x08[10:8];
        ROCE_MODE = 0x08[7:6];
        RESERVED_LKEY = 0x08[4:4];
        UAR = 0x0c[23:0] Number;
        QPN = 0x10[23:0] Number;
        REMOTE_QPN = 0x14[23:0] Number;
        LOG_ACK_FREQUENCY = 0x70[31:28];
        LOG_REQUESTER_READS = 0x70[23:21];
        RETRY_COUNT = 0x70[18:16];
        RNR_RETRY = 0x70[15:13];
        FAST_REGISTER = 0x70[11:11];
        SEND_PSN = 0x78[23:0] Number;
        SEND_CQN = 0x7c[23:0] Number;
        ROCE_ENTROPY = 0x80[31:16] Number;
        LAST_ACKED_PSN = 0x88[23:0] Number;
        SSN = 0x8c[23:0];
        LOG_RESPONDER_READS = 0x90[23:21];
        REMOTE_READ = 0x90[15:15];
        REMOTE_WRITE = 0x90[14:14];
        REMOTE_ATOMIC = 0x90[13:13];
        PAGE_OFFSET = 0x90[11:6] Address;
        NO_CREDITS = 0x90[4:4];
        FORCE_PRIORITY = 0x90[3:3];
        RNR_TIMER = 0x94[28:24];
        RECEIVE_PSN = 0x94[23:0] Number;
        XRCD = 0x98[15:0] Number;
        RECEIVE_CQN = 0x9c[23:0] Number;
        DOORBELL_RECORD = 0xa0[63:0] Address;
        QKEY = 0xa8[31:0];
        TUNNEL_MODE = 0xac[30:28];
        USES_SRQ = 0xac[24:24];
        SRQN = 0xac[23:0] Number;
        MSN = 0xb0[23:0];
        RQ_COUNTER = 0xb4[31:16];
        SQ_COUNTER = 0xb4[15:0];
        RATE_LIMIT = 0xbc[31:16];
        QOS_VPORT = 0xbc[7:0];
        KEEP_VLAN = 0xc0[30:30];
        SCATTER_FCS = 0xc0[29:29];
        INLINE_RECEIVE = 0xc0[25:25];
        LOG_PAGE_SIZE = 0xc8[29:24];
        MTT_ADDRESS = 0xc8[39:0] Address;
    }
}

layout! {
    /// The mailbox of a QP's state changes, and the reply to QUERY_QP.
    modify_qp, 0x100, "" = qpc at 0x08 {
        OPTIONAL = 0x00[31:0];
    }
}

layout! {
    /// An entry of the multicast table, at its largest.
    mcg, 0x1000 {
        NEXT = 0x00[31:6] Number;
        PROTOCOL = 0x04[31:30];
        MEMBER_COUNT = 0x04[23:0];
        GID = 0x10[127:0];
        MEMBERS = 0x20[32511:0] Number;
    }
}

layout! {
    /// The mailbox of MGID_HASH.
    mgid, 0x10 {
        GID = 0x00[127:0];
    }
}

layout! {
    /// The mailbox of WRITE_MTT.
    write_mtt, 0x1000 {
        FIRST = 0x00[63:0] Address;
        ENTRIES = 0x10[32639:0] Address;
    }
}
