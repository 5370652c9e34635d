//! Mailboxes of bring-up and of the ports (Linux: `fw.c`, `port.c`).

layout! {
    /// The reply to QUERY_FW.
    query_fw, 0x100 {
        PAGES = 0x00[31:16];
        MAJOR = 0x00[15:0];
        SUBMINOR = 0x04[31:16];
        MINOR = 0x04[15:0];
        FUNCTION = 0x08[23:16];
        INTERFACE_REVISION = 0x08[15:0];
        LOG_MAX_COMMANDS = 0x0c[7:0];
        CLEAR_INTERRUPT_OFFSET = 0x20[63:0];
        CLEAR_INTERRUPT_BAR = 0x28[31:30];
        ERROR_BUFFER_OFFSET = 0x30[63:0];
        ERROR_BUFFER_DWORDS = 0x38[31:0];
        ERROR_BUFFER_BAR = 0x3c[31:30];
        CHANNEL_OFFSET = 0x40[63:0];
        CHANNEL_BAR = 0x48[31:30];
        CLOCK_OFFSET = 0x50[63:0];
        CLOCK_BAR = 0x58[31:30];
    }
}

layout! {
    /// What crashing firmware leaves in BAR0. The names are guesses from three published buffers.
    error_buffer, 0x40 {
        CODE = 0x00[31:0] Address;
        FIRMWARE = 0x08[31:0];
        CALLER = 0x10[31:0] Address;
        DETAILS = 0x14[351:0];
    }
}

layout! {
    /// One entry of the list that MAP_FA, MAP_ICM_AUX and MAP_ICM take.
    page, 0x10 {
        ICM_ADDRESS = 0x00[63:0] Address;
        BUS_ADDRESS = 0x08[63:12] Address;
        LOG_PAGES = 0x0c[5:0] Address;
    }
}

layout! {
    /// The mailbox of MOD_STAT_CFG, and its reply about a port.
    stat_cfg, 0x100 {
        SET_LOG_PAGE_SIZE = 0x00[8:8];
        LOG_PAGE_SIZE = 0x00[7:0];
        GUID_HIGH = 0x14[31:0];
        GUID_LOW = 0x1c[31:0];
    }
}

layout! {
    /// The reply to QUERY_DEV_CAP.
    dev_cap, 0x100 {
        LOG_MAX_SRQ_SIZE = 0x10[31:24];
        LOG_MAX_QP_SIZE = 0x10[23:16];
        LOG_RESERVED_QPS = 0x10[11:8];
        LOG_MAX_QPS = 0x10[4:0];
        LOG_RESERVED_SRQS = 0x14[31:28];
        LOG_MAX_SRQS = 0x14[20:16];
        LOG_MAX_CQ_SIZE = 0x18[23:16];
        LOG_RESERVED_CQS = 0x18[11:8];
        LOG_MAX_CQS = 0x18[4:0];
        LOG_MAX_MPTS = 0x1c[21:16];
        LOG_RESERVED_EQS = 0x1c[11:8];
        LOG_MAX_EQS = 0x1c[3:0];
        LOG_RESERVED_MTTS = 0x20[31:28];
        LOG_MAX_REGION_SIZE = 0x20[22:16];
        LOG_RESERVED_MPTS = 0x20[11:8];
        LOG_MAX_MTTS = 0x20[5:0];
        SYSTEM_EQS = 0x24[11:0];
        LOG_MAX_REQUESTER_READS = 0x28[21:16];
        LOG_MAX_RESPONDER_READS = 0x28[5:0];
        LOG_MAX_GSO_SIZE = 0x2c[20:16];
        RSS = 0x2c[13:8];
        LOG_MAX_READS = 0x2c[5:0];
        RESIZE_SRQ = 0x30[0:0];
        PORT_BEACON = 0x34[31:31];
        ACK_DELAY = 0x34[20:16];
        PORTS = 0x34[3:0];
        LOG_MAX_MESSAGE = 0x38[28:24];
        STATIC_RATES = 0x3c[31:16];
        TIMESTAMPS = 0x3c[15:15];
        FLAGS = 0x40[63:0];
        RESERVED_UARS = 0x48[31:28];
        LOG_UAR_MIB = 0x48[21:16];
        LOG_MIN_PAGE_SIZE = 0x48[7:0];
        BLUEFLAME = 0x4c[31:31];
        LOG_BLUEFLAME_SIZE = 0x4c[20:16];
        LOG_BLUEFLAME_PER_PAGE = 0x4c[13:8];
        LOG_BLUEFLAME_PAGES = 0x4c[5:0];
        MAX_SEND_ENTRIES = 0x50[23:16];
        MAX_SEND_WQE_SIZE = 0x50[15:0];
        MAX_RECEIVE_ENTRIES = 0x54[23:16];
        MAX_RECEIVE_WQE_SIZE = 0x54[15:0];
        ETHERNET_FLAGS = 0x5c[31:0];
        LOG_MAX_GROUP_QPS = 0x60[23:16];
        RESERVED_GROUPS = 0x60[11:8];
        LOG_MAX_GROUPS = 0x60[7:0];
        RESERVED_PDS = 0x64[31:28];
        LOG_MAX_PDS = 0x64[21:16];
        RESERVED_XRCDS = 0x64[15:12];
        LOG_MAX_XRCDS = 0x64[4:0];
        MAX_COUNTERS = 0x68[31:0];
        FLAGS_2_HIGH = 0x70[31:24];
        SOFTWARE_CQ_INIT = 0x70[23:23];
        FLAGS_2_LOW = 0x70[22:0];
        FLOW_STEERING = 0x74[31:0];
        SL_TO_VL_EVENT = 0x78[29:29];
        EQE_STRIDE = 0x78[15:15];
        CQE_STRIDE = 0x78[14:14];
        RDMARC_ENTRY_SIZE = 0x80[31:16];
        QPC_ENTRY_SIZE = 0x80[15:0];
        AUXC_ENTRY_SIZE = 0x84[31:16];
        ALTC_ENTRY_SIZE = 0x84[15:0];
        EQC_ENTRY_SIZE = 0x88[31:16];
        CQC_ENTRY_SIZE = 0x88[15:0];
        SRQC_ENTRY_SIZE = 0x8c[31:16];
        CMPT_ENTRY_SIZE = 0x8c[15:0];
        MTT_ENTRY_SIZE = 0x90[31:16];
        DMPT_ENTRY_SIZE = 0x90[15:0];
        MEMORY_FLAGS = 0x94[31:0];
        RESERVED_LKEY = 0x98[31:0];
        FLAGS_3 = 0x9c[31:0];
        MAX_ICM_SIZE = 0xa0[63:0];
        HIGH_RATE_QPN_BASE = 0xa8[23:0];
        HIGH_RATE_QPN_RANGE = 0xac[23:0];
        MAD_DEMUX = 0xb0[0:0];
        CLOCK_TO_USER = 0xc0[23:23];
        RATE_LIMITS = 0xcc[31:16];
        HEALTH_BUFFER = 0xe4[31:0];
    }
}

layout! {
    /// The reply to QUERY_PORT.
    query_port, 0x100 {
        LINK_UP = 0x00[31:31];
        STEERING_OPTIMIZED = 0x00[29:29];
        SENSE_BY_DEFAULT = 0x00[28:28];
        SUGGESTS_ETHERNET = 0x00[27:27];
        ETHERNET = 0x00[25:25];
        INFINIBAND = 0x00[24:24];
        IB_MTU = 0x00[19:16];
        ETHERNET_MTU = 0x00[15:0];
        ETHERNET_SPEED = 0x04[23:16];
        WIDTHS = 0x04[11:8];
        LOG_GIDS = 0x04[7:4];
        LOG_PKEYS = 0x04[3:0];
        LOG_VLANS = 0x08[15:12];
        LOG_MACS = 0x08[11:8];
        TRAFFIC_CLASSES = 0x08[7:4];
        VLS = 0x08[3:0];
        MAC = 0x10[63:0];
        TRANSCEIVER = 0x18[127:0];
    }
}

layout! {
    /// The reply to QUERY_FUNC.
    query_func, 0x100 {
        FUNCTION = 0x00[31:0];
        RESERVED_EQS = 0x04[31:16];
        MAX_EQS = 0x04[15:0];
        RESERVED_UARS = 0x08[3:0];
    }
}

layout! {
    /// The reply to QUERY_ADAPTER. Each dword of the board id is byte-swapped.
    query_adapter, 0x100 {
        INTA_PIN = 0x10[31:24];
        VENDOR_DATA = 0x20[1663:0];
        BOARD_ID = 0xf0[127:0];
    }
}

layout! {
    /// The mailbox of INIT_HCA, and the reply to QUERY_HCA.
    init_hca, 0x200 {
        VERSION = 0x00[31:24];
        GLOBAL_CAPS = 0x04[31:24];
        CORE_CLOCK_MHZ = 0x0c[31:16];
        LOG_CACHE_LINE = 0x0c[15:13];
        CACHE_LINE_VALID = 0x0c[12:12];
        PHV_CHECK = 0x0c[9:9];
        RSS_IP_FRAGMENTS = 0x14[13:13];
        MANAGED_STEERING = 0x14[6:6];
        COUNTERS = 0x14[4:4];
        IPOIB_CHECKSUM = 0x14[3:3];
        QOS = 0x14[2:2];
        BIG_ENDIAN_HOST = 0x14[1:1];
        CHECK_UD_PORT = 0x14[0:0];
        RECOVERABLE_ERROR_EVENT = 0x18[31:31];
        QPC_BASE = 0x30[63:5] Address;
        LOG_QPS = 0x34[4:0];
        SRQC_BASE = 0x48[63:5] Address;
        LOG_SRQS = 0x4c[4:0];
        CQC_BASE = 0x50[63:5] Address;
        LOG_CQS = 0x54[4:0];
        CQE_64 = 0x58[30:30];
        EQE_64 = 0x58[29:29];
        LOG_EQE_STRIDE = 0x58[6:4];
        LOG_CQE_STRIDE = 0x58[2:0];
        ALTC_BASE = 0x60[63:0] Address;
        AUXC_BASE = 0x70[63:0] Address;
        EQC_BASE = 0x80[63:5] Address;
        LOG_EQS = 0x84[4:0];
        SYSTEM_EQS = 0x88[11:0];
        RDMARC_BASE = 0x90[63:5] Address;
        LOG_READS_PER_QP = 0x94[2:0];
        MCG_BASE = 0xc0[63:0] Address;
        LOG_MCG_ENTRY_SIZE = 0xd0[4:0];
        LOG_MCG_HASH_SIZE = 0xd4[4:0];
        UNICAST_STEERING = 0xd8[27:27];
        LOG_MCGS = 0xd8[4:0];
        DMPT_BASE = 0xf0[63:0] Address;
        MEMORY_WINDOWS = 0xf8[31:31];
        LOG_MPTS = 0xf8[5:0];
        MTT_BASE = 0x100[63:0] Address;
        CMPT_BASE = 0x108[63:0] Address;
        LOG_UARS = 0x128[15:8];
        LOG_UAR_PAGE_SIZE = 0x128[7:0];
        DRIVER_VERSION = 0x140[511:0];
        FLOW_STEERING = 0x1d0[383:0];
    }
}

layout! {
    /// The mailbox of SET_PORT for an InfiniBand port.
    set_port, 0x100 {
        SET_SPEEDS = 0x00[28:28];
        SET_MTU_CAP = 0x00[22:22];
        SET_VL_CAP = 0x00[21:21];
        SET_PKEY_TABLE_SIZE = 0x00[20:20];
        SET_GID_TABLE_SIZE = 0x00[19:19];
        MTU_CAP = 0x00[15:12];
        VL_CAP = 0x00[7:4];
        SET_CAPABILITY_MASK = 0x00[1:1];
        RESET_QKEY_VIOLATIONS = 0x00[0:0];
        CAPABILITY_MASK = 0x04[31:0];
        PKEY_TABLE_SIZE = 0x28[31:16];
        GID_TABLE_SIZE = 0x28[15:0];
        SPEEDS = 0x70[7:4];
    }
}

layout! {
    /// The mailbox of SET_NODE.
    set_node, 0x40 {
        DESCRIPTION = 0x00[511:0];
    }
}

layout! {
    /// The mailbox of MAD_DEMUX: the attributes that firmware keeps from the host.
    mad_demux, 0x100 {
        SET_ATTRIBUTES = 0x10[31:0];
        RESPONSE_ATTRIBUTES = 0x20[31:0];
        TRAP_ATTRIBUTES = 0x40[31:0];
        REPRESS_ATTRIBUTES = 0x70[31:0];
    }
}

layout! {
    /// The reply to GET_OP_REQ. From 0x20 on it is an entry of the multicast table.
    op_request, 0x100 {
        MODIFIER = 0x08[31:0];
        TOKEN = 0x14[31:16];
        TYPE = 0x18[11:0];
        PROTOCOL = 0x24[31:30];
        REMOVE = 0x24[24:24];
        MEMBER_COUNT = 0x24[23:0];
        GID = 0x30[127:0];
        FIRST_MEMBER = 0x40[31:0] Number;
    }
}

layout! {
    /// The mailbox of CONFIG_DEV.
    config_dev, 0x84 {
        UPDATE = 0x00[31:0];
        VXLAN_UDP_PORT = 0x10[31:16];
        ROCE_V2_ENTROPY = 0x14[31:16];
        ROCE_V2_UDP_PORT = 0x14[15:0];
        ROCE_FLAGS = 0x18[31:0];
        RECEIVE_CHECKSUM = 0x80[7:0];
    }
}

layout! {
    /// The reply to QUERY_IF_STAT.
    if_stat, 0x30 {
        MODE = 0x00[7:0];
        INTERFACES = 0x04[31:0];
        RECEIVED_FRAMES = 0x10[63:0];
        RECEIVED_BYTES = 0x18[63:0];
        SENT_FRAMES = 0x20[63:0];
        SENT_BYTES = 0x28[63:0];
    }
}

layout! {
    /// The reply to DIAG_RPRT: the transport's error counters (Linux: `mlx4_ib`'s `diag_basic`).
    diagnostics, 0x200 {
        RECEIVE_LENGTH = 0x00[31:0];
        SEND_LENGTH = 0x04[31:0];
        RECEIVE_OPERATION = 0x08[31:0];
        SEND_OPERATION = 0x0c[31:0];
        RECEIVE_PROTECTION = 0x18[31:0];
        SEND_PROTECTION = 0x1c[31:0];
        RECEIVE_FLUSHED = 0x20[31:0];
        SEND_FLUSHED = 0x24[31:0];
        SEND_BIND = 0x2c[31:0];
        SEND_BAD_RESPONSE = 0x34[31:0];
        SEND_INVALID_REQUEST = 0x44[31:0];
        RECEIVE_INVALID_REQUEST = 0x48[31:0];
        SEND_REMOTE_ACCESS = 0x4c[31:0];
        RECEIVE_REMOTE_ACCESS = 0x50[31:0];
        SEND_REMOTE_OPERATION = 0x54[31:0];
        SEND_RETRIES_EXCEEDED = 0x5c[31:0];
        SEND_RNR_RETRIES_EXCEEDED = 0x64[31:0];
        RECEIVE_RNR = 0x68[31:0];
        SEND_RNR = 0x6c[31:0];
        RECEIVE_OUT_OF_SEQUENCE = 0x100[31:0];
        SEND_OUT_OF_SEQUENCE = 0x104[31:0];
        DATAGRAMS_DROPPED = 0x118[31:0];
        RECEIVE_DUPLICATES = 0x130[31:0];
        SEND_TIMEOUTS = 0x134[31:0];
        CQ_OVERRUNS = 0x1a0[31:0];
    }
}
