//! What the card writes to the host: completions and events (Linux: `cq.h`, `device.h`).

layout! {
    /// A completion. In a 64-byte entry it is the second half.
    cqe, 0x20 {
        QPN = 0x00[23:0] Number;
        IMMEDIATE = 0x04[31:0];
        GRH = 0x08[31:31];
        PATH_BITS = 0x08[30:24];
        REMOTE_QPN_OR_SRQN = 0x08[23:0] Number;
        SL = 0x0c[31:28];
        REMOTE_LID = 0x0c[15:0] Address;
        CHECKSUM_STATUS = 0x10[31:0];
        BYTE_COUNT = 0x14[31:0];
        WQE_INDEX = 0x18[31:16];
        VENDOR_SYNDROME = 0x18[15:8];
        SYNDROME = 0x18[7:0];
        OWNER = 0x1c[7:7];
        IS_SEND = 0x1c[6:6];
        OPCODE = 0x1c[4:0];
    }
}

layout! {
    /// What replaces a completion's SL and LID on a CQ with timestamps.
    cqe_timestamp, 0x20 {
        HIGH = 0x0c[31:0];
        LOW = 0x1c[23:8];
    }
}

/// The opcodes of completions other than a send's, which repeats its WQE's.
pub mod cqe_opcode {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const WRITE_WITH_IMMEDIATE: u8 = 0x00;
    pub const SEND: u8 = 0x01;
    pub const SEND_WITH_IMMEDIATE: u8 = 0x02;
    pub const SEND_WITH_INVALIDATE: u8 = 0x03;
    pub const RESIZE: u8 = 0x16;
    pub const ERROR: u8 = 0x1e;
}

/// Why a work request failed.
pub mod syndrome {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const LOCAL_LENGTH: u8 = 0x01;
    pub const LOCAL_OPERATION: u8 = 0x02;
    pub const LOCAL_PROTECTION: u8 = 0x04;
    pub const FLUSHED: u8 = 0x05;
    pub const BIND: u8 = 0x06;
    pub const BAD_RESPONSE: u8 = 0x10;
    pub const LOCAL_ACCESS: u8 = 0x11;
    pub const REMOTE_INVALID_REQUEST: u8 = 0x12;
    pub const REMOTE_ACCESS: u8 = 0x13;
    pub const REMOTE_OPERATION: u8 = 0x14;
    pub const RETRIES_EXCEEDED: u8 = 0x15;
    pub const RNR_RETRIES_EXCEEDED: u8 = 0x16;
}

layout! {
    /// What all events share. `NUMBER` is the CQ, QP or SRQ of those that concern one.
    eqe, 0x20 {
        TYPE = 0x00[23:16];
        SUBTYPE = 0x00[7:0];
        NUMBER = 0x04[23:0] Number;
        OWNER = 0x1c[7:7];
    }
}

layout! {
    /// The event that ends a command.
    command_event, 0x20 {
        OPCODE = 0x04[27:16];
        TOKEN = 0x04[15:0];
        IN_MODIFIER = 0x08[31:0];
        STATUS = 0x0c[7:0];
        OUT_PARAM = 0x10[63:0];
    }
}

layout! {
    /// The event of a CQ's failure.
    cq_error_event, 0x20 {
        SYNDROME = 0x0c[7:0];
    }
}

layout! {
    /// The event of a port that went down or became active.
    port_event, 0x20 {
        PORT = 0x0c[31:28];
    }
}

layout! {
    /// The event of a change that a subnet manager made. `TABLE` replaces the fields after `PORT`
    /// when a table changed.
    management_event, 0x20 {
        PORT = 0x04[7:0];
        MANAGER_LID = 0x08[31:16];
        LID = 0x08[15:0];
        CHANGED = 0x0c[31:0];
        MANAGER_SL = 0x10[7:0];
        GID_PREFIX = 0x14[63:0];
        TABLE = 0x08[63:0];
    }
}

layout! {
    /// The fatal warning that the card is too hot, in degrees Celsius.
    heat_event, 0x20 {
        TEMPERATURE = 0x04[31:16];
        THRESHOLD = 0x04[15:0];
    }
}

layout! {
    /// The recoverable error of a bad cable.
    cable_event, 0x20 {
        PORT = 0x04[7:0];
    }
}

/// The types of event, which are also their bits in MAP_EQ's mask.
pub mod event {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const COMPLETION: u8 = 0x00;
    pub const COMMUNICATION_ESTABLISHED: u8 = 0x02;
    pub const SQ_DRAINED: u8 = 0x03;
    pub const CQ_ERROR: u8 = 0x04;
    pub const QP_FATAL: u8 = 0x05;
    pub const CARD_FATAL: u8 = 0x08;
    pub const PORT_CHANGE: u8 = 0x09;
    pub const COMMAND: u8 = 0x0a;
    pub const QP_INVALID_REQUEST: u8 = 0x10;
    pub const QP_ACCESS_ERROR: u8 = 0x11;
    pub const LAST_WQE: u8 = 0x13;
    pub const SRQ_LIMIT: u8 = 0x14;
    pub const OP_REQUIRED: u8 = 0x1a;
    pub const FATAL_WARNING: u8 = 0x1b;
    pub const MANAGEMENT_CHANGE: u8 = 0x1d;
    pub const RECOVERABLE_ERROR: u8 = 0x3e;
}
