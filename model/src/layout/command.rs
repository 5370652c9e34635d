//! The command register, and each command's opcode, mailboxes and place in bring-up (Linux: `cmd.h`).

use super::boot::*;
use super::context::*;
use super::{Layout, ethernet, mad};

layout! {
    /// The command register.
    hcr, 0x1c {
        IN_PARAM = 0x00[63:0];
        IN_MODIFIER = 0x08[31:0];
        OUT_PARAM = 0x0c[63:0];
        TOKEN = 0x14[31:16];
        STATUS = 0x18[31:24];
        GO = 0x18[23:23];
        EVENT = 0x18[22:22];
        TOGGLE = 0x18[21:21];
        OP_MODIFIER = 0x18[15:12];
        OPCODE = 0x18[11:0];
    }
}

/// How a command ends.
pub mod status {
    #![expect(missing_docs, reason = "the names are the meanings")]
    pub const OK: u8 = 0x00;
    pub const INTERNAL_ERROR: u8 = 0x01;
    pub const BAD_OPCODE: u8 = 0x02;
    pub const BAD_PARAMETER: u8 = 0x03;
    pub const BAD_SYSTEM_STATE: u8 = 0x04;
    pub const BAD_RESOURCE: u8 = 0x05;
    pub const RESOURCE_BUSY: u8 = 0x06;
    pub const BAD_RESOURCE_STATE: u8 = 0x09;
    pub const BAD_INDEX: u8 = 0x0a;
    pub const ICM_ERROR: u8 = 0x0c;
    pub const BAD_PACKET: u8 = 0x30;
    pub const BAD_SIZE: u8 = 0x40;
}

/// How far bring-up has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Before RUN_FW.
    #[default]
    Boot,
    /// Between RUN_FW and INIT_HCA.
    Running,
    /// After INIT_HCA.
    Open,
}

/// A mailbox, and one bit for each op modifier with which the command has it.
type Mailbox = Option<(&'static Layout, u16)>;

/// A firmware command.
#[derive(Debug)]
pub struct Command {
    /// Linux's name for it.
    pub name: &'static str,
    /// Its opcode.
    pub opcode: u16,
    pub(crate) op: Op,
    pub(crate) stages: std::ops::RangeInclusive<Stage>,
    /// One bit for each op modifier that it takes.
    pub(crate) modifiers: u16,
    input: Mailbox,
    output: Mailbox,
}

impl Command {
    /// The command with this opcode.
    pub fn by_opcode(opcode: u16) -> Option<&'static Command> {
        COMMANDS.iter().find(|command| command.opcode == opcode)
    }

    /// The command with this name, in either case.
    pub fn by_name(name: &str) -> Option<&'static Command> {
        COMMANDS.iter().find(|command| command.name.eq_ignore_ascii_case(name))
    }

    /// The mailbox that the command reads. A page list repeats it.
    pub fn input(&self, op_modifier: u8, in_modifier: u32) -> Option<&'static Layout> {
        match (self.op, op_modifier) {
            (Op::SetPort, 1) => Some(ethernet::set_port(in_modifier)),
            _ => with_modifier(self.input, op_modifier),
        }
    }

    /// The mailbox that the command writes.
    pub fn output(&self, op_modifier: u8) -> Option<&'static Layout> {
        with_modifier(self.output, op_modifier)
    }

    /// Whether the input mailbox is a list of pages, as long as the in modifier says.
    pub fn takes_pages(&self) -> bool {
        matches!(self.op, Op::MapFa | Op::MapIcmAux | Op::MapIcm)
    }
}

fn with_modifier(mailbox: Mailbox, op_modifier: u8) -> Option<&'static Layout> {
    mailbox.filter(|(_, modifiers)| modifiers >> (op_modifier & 0xf) & 1 != 0).map(|(layout, _)| layout)
}

macro_rules! commands {
    (@mailbox) => { None };
    (@mailbox $layout:expr) => { Some(($layout, u16::MAX)) };
    (@mailbox $layout:expr, $only:literal) => { Some(($layout, 1 << $only)) };
    ($(
        $op:ident $name:literal $opcode:literal, $first:ident..=$last:ident, [$($modifier:literal)+]
        $(takes $($input:ident)::+ $(if $input_only:literal)?)?
        $(, gives $($output:ident)::+ $(if $output_only:literal)?)?;
    )*) => {
        /// The commands, for dispatch.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Op { $($op),* }

        /// Every command that the model knows.
        pub static COMMANDS: &[Command] = &[$(Command {
            name: $name,
            opcode: $opcode,
            op: Op::$op,
            stages: Stage::$first..=Stage::$last,
            modifiers: 0 $(| 1 << $modifier)+,
            input: commands!(@mailbox $(&$($input)::+::LAYOUT $(, $input_only)?)?),
            output: commands!(@mailbox $(&$($output)::+::LAYOUT $(, $output_only)?)?),
        }),*];
    };
}

// Name and opcode, the stages in which it is legal, its op modifiers, its mailboxes.
commands! {
    QueryFw "QUERY_FW" 0x04, Boot..=Open, [0], gives query_fw;
    QueryAdapter "QUERY_ADAPTER" 0x06, Boot..=Open, [0], gives query_adapter;
    Nop "NOP" 0x31, Boot..=Open, [0];
    MapFa "MAP_FA" 0xfff, Boot..=Boot, [0] takes page;
    UnmapFa "UNMAP_FA" 0xffe, Boot..=Running, [0];
    RunFw "RUN_FW" 0xff6, Boot..=Boot, [0];
    ModStatCfg "MOD_STAT_CFG" 0x34, Running..=Open, [0 2] takes stat_cfg if 0, gives stat_cfg if 2;
    QueryDevCap "QUERY_DEV_CAP" 0x03, Running..=Open, [0], gives dev_cap;
    QueryPort "QUERY_PORT" 0x43, Running..=Open, [0], gives query_port;
    SensePort "SENSE_PORT" 0x4d, Running..=Open, [0];
    QueryFunc "QUERY_FUNC" 0x56, Running..=Open, [0], gives query_func;
    SetIcmSize "SET_ICM_SIZE" 0xffd, Running..=Running, [0];
    MapIcmAux "MAP_ICM_AUX" 0xffc, Running..=Running, [0] takes page;
    UnmapIcmAux "UNMAP_ICM_AUX" 0xffb, Boot..=Running, [0];
    MapIcm "MAP_ICM" 0xffa, Running..=Open, [0] takes page;
    UnmapIcm "UNMAP_ICM" 0xff9, Boot..=Open, [0];
    InitHca "INIT_HCA" 0x07, Running..=Running, [0] takes init_hca;
    QueryHca "QUERY_HCA" 0x0b, Running..=Open, [0], gives init_hca;
    CloseHca "CLOSE_HCA" 0x08, Open..=Open, [0 1];
    HealthCheck "HW_HEALTH_CHECK" 0x50, Running..=Open, [0];
    ConfigDev "CONFIG_DEV" 0x3a, Open..=Open, [0 1] takes config_dev if 0, gives config_dev if 1;
    SetPort "SET_PORT" 0x0c, Open..=Open, [0 1] takes set_port;
    SetVlanFilter "SET_VLAN_FLTR" 0x47, Open..=Open, [0] takes ethernet::vlan_filter;
    SetMulticastFilter "SET_MCAST_FLTR" 0x48, Open..=Open, [0 1 2];
    DumpEthStats "DUMP_ETH_STATS" 0x49, Open..=Open, [0], gives ethernet::ethernet_stats;
    InitPort "INIT_PORT" 0x09, Open..=Open, [0];
    ClosePort "CLOSE_PORT" 0x0a, Open..=Open, [0];
    SetNode "SET_NODE" 0x5a, Open..=Open, [0] takes set_node;
    MadIfc "MAD_IFC" 0x24, Open..=Open, [0 1 2 3 4 5 6 7] takes mad::mad_ifc, gives mad::smp;
    MadDemux "MAD_DEMUX" 0x203, Open..=Open, [0 1 2] takes mad_demux if 0, gives mad_demux if 2;
    GetOpReq "GET_OP_REQ" 0x59, Open..=Open, [0 1], gives op_request if 0;
    ConfSpecialQp "CONF_SPECIAL_QP" 0x23, Open..=Open, [0];
    QueryIfStat "QUERY_IF_STAT" 0x54, Open..=Open, [0], gives if_stat;
    DiagRprt "DIAG_RPRT" 0x30, Open..=Open, [2], gives diagnostics;
    Sw2HwMpt "SW2HW_MPT" 0x0d, Open..=Open, [0] takes mpt;
    QueryMpt "QUERY_MPT" 0x0e, Open..=Open, [0], gives mpt;
    Hw2SwMpt "HW2SW_MPT" 0x0f, Open..=Open, [0 1], gives mpt if 0;
    WriteMtt "WRITE_MTT" 0x11, Open..=Open, [0] takes write_mtt;
    SyncTpt "SYNC_TPT" 0x2f, Open..=Open, [0];
    MapEq "MAP_EQ" 0x12, Open..=Open, [0];
    Sw2HwEq "SW2HW_EQ" 0x13, Open..=Open, [0] takes eqc;
    Hw2SwEq "HW2SW_EQ" 0x14, Open..=Open, [0 1], gives eqc if 0;
    QueryEq "QUERY_EQ" 0x15, Open..=Open, [0], gives eqc;
    Sw2HwCq "SW2HW_CQ" 0x16, Open..=Open, [0 1] takes cqc;
    Hw2SwCq "HW2SW_CQ" 0x17, Open..=Open, [0 1], gives cqc if 0;
    QueryCq "QUERY_CQ" 0x18, Open..=Open, [0], gives cqc;
    ModifyCq "MODIFY_CQ" 0x2c, Open..=Open, [0 1] takes cqc;
    Sw2HwSrq "SW2HW_SRQ" 0x35, Open..=Open, [0] takes srqc;
    Hw2SwSrq "HW2SW_SRQ" 0x36, Open..=Open, [0 1], gives srqc if 0;
    QuerySrq "QUERY_SRQ" 0x37, Open..=Open, [0], gives srqc;
    ArmSrq "ARM_SRQ" 0x40, Open..=Open, [0];
    Rst2Init "RST2INIT_QP" 0x19, Open..=Open, [0] takes modify_qp;
    Init2Init "INIT2INIT_QP" 0x2d, Open..=Open, [0] takes modify_qp;
    Init2Rtr "INIT2RTR_QP" 0x1a, Open..=Open, [0] takes modify_qp;
    Rtr2Rts "RTR2RTS_QP" 0x1b, Open..=Open, [0] takes modify_qp;
    Rts2Rts "RTS2RTS_QP" 0x1c, Open..=Open, [0] takes modify_qp;
    SqErr2Rts "SQERR2RTS_QP" 0x1d, Open..=Open, [0] takes modify_qp;
    Rts2Sqd "RTS2SQD_QP" 0x1f, Open..=Open, [0] takes modify_qp;
    Sqd2Sqd "SQD2SQD_QP" 0x38, Open..=Open, [0] takes modify_qp;
    Sqd2Rts "SQD2RTS_QP" 0x20, Open..=Open, [0] takes modify_qp;
    ToErr "2ERR_QP" 0x1e, Open..=Open, [0] takes modify_qp;
    ToRst "2RST_QP" 0x21, Open..=Open, [2 3];
    QueryQp "QUERY_QP" 0x22, Open..=Open, [0], gives modify_qp;
    ReadMcg "READ_MCG" 0x25, Open..=Open, [0], gives mcg;
    WriteMcg "WRITE_MCG" 0x26, Open..=Open, [0 1] takes mcg;
    MgidHash "MGID_HASH" 0x27, Open..=Open, [0 1] takes mgid;
}
