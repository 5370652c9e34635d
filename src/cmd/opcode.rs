//! The commands that the driver sends, under the names that Linux gives them.

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opcode {
    pub(crate) code: u16,
    pub(crate) name: &'static str,
}

impl Serialize for Opcode {
    fn serialize<S: Serializer>(&self, into: S) -> Result<S::Ok, S::Error> {
        self.code.serialize(into)
    }
}

impl<'de> Deserialize<'de> for Opcode {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        u16::deserialize(from).map(Self::by_code)
    }
}

macro_rules! opcodes {
    ($($code:literal $constant:ident $(as $name:literal)?,)+) => {
        $(pub(crate) const $constant: Opcode = Opcode { code: $code, name: [$($name,)? stringify!($constant)][0] };)+

        impl Opcode {
            pub(crate) fn by_code(code: u16) -> Self {
                [$($constant),+].into_iter().find(|known| known.code == code).unwrap_or(Self { code, name: "a command" })
            }
        }
    };
}

opcodes! {
    // The firmware and its memory.
    0x004 QUERY_FW,
    0xfff MAP_FA,
    0xffe UNMAP_FA,
    0xff6 RUN_FW,
    0x034 MOD_STAT_CFG,
    0xffd SET_ICM_SIZE,
    0xffc MAP_ICM_AUX,
    0xffb UNMAP_ICM_AUX,
    0xffa MAP_ICM,
    0xff9 UNMAP_ICM,
    // The adapter.
    0x003 QUERY_DEV_CAP,
    0x006 QUERY_ADAPTER,
    0x056 QUERY_FUNC,
    0x007 INIT_HCA,
    0x00b QUERY_HCA,
    0x008 CLOSE_HCA,
    0x031 NOP,
    0x059 GET_OP_REQ,
    // Ports.
    0x043 QUERY_PORT,
    0x04d SENSE_PORT,
    0x03a CONFIG_DEV,
    0x00c SET_PORT,
    0x047 SET_VLAN_FLTR,
    0x048 SET_MCAST_FLTR,
    0x009 INIT_PORT,
    0x00a CLOSE_PORT,
    0x024 MAD_IFC,
    0x203 MAD_DEMUX,
    0x023 CONF_SPECIAL_QP,
    0x027 MGID_HASH,
    0x026 WRITE_MCG,
    // Objects, which software hands to hardware and takes back.
    0x00d SW2HW_MPT,
    0x00f HW2SW_MPT,
    0x012 MAP_EQ,
    0x013 SW2HW_EQ,
    0x014 HW2SW_EQ,
    0x016 SW2HW_CQ,
    0x017 HW2SW_CQ,
    0x02c MODIFY_CQ,
    0x035 SW2HW_SRQ,
    0x036 HW2SW_SRQ,
    0x037 QUERY_SRQ,
    0x040 ARM_SRQ,
    // Queue pairs.
    0x019 RST2INIT_QP,
    0x02d INIT2INIT_QP,
    0x01a INIT2RTR_QP,
    0x01b RTR2RTS_QP,
    0x01c RTS2RTS_QP,
    0x01d SQERR2RTS_QP,
    0x01f RTS2SQD_QP,
    0x038 SQD2SQD_QP,
    0x020 SQD2RTS_QP,
    0x01e TO_ERR_QP as "2ERR_QP",
    0x021 TO_RST_QP as "2RST_QP",
    0x022 QUERY_QP,
    // Only for snapshots.
    0x00e QUERY_MPT,
    0x015 QUERY_EQ,
    0x018 QUERY_CQ,
    0x030 DIAG_RPRT,
    0x054 QUERY_IF_STAT,
}
