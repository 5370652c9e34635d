//! Firmware's commands: the checks that all share, then each one's meaning.

mod ethernet;
mod ports;
mod queries;

use crate::figures::PAGE;
use crate::hca::{Area, Class, Hca, Objects};
use crate::layout::boot::{mad_demux, page, stat_cfg};
use crate::layout::command::{Command, Op, Stage, hcr};
use crate::layout::context::mgid;
use crate::observer::Subject;
use crate::options::Output;
use crate::qp::Qps;
use crate::rules::{self, Checked, advise, only_named_bits, require};

/// A command, as the command register holds it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub opcode: u16,
    pub op_modifier: u8,
    pub in_modifier: u32,
    pub in_param: u64,
    pub out_param: u64,
}

/// What a command gives back.
#[derive(Debug, Default)]
pub(crate) struct Reply {
    pub immediate: Option<u64>,
    pub mailbox: Vec<u8>,
}

impl From<()> for Reply {
    fn from((): ()) -> Reply {
        Reply::default()
    }
}

impl From<u64> for Reply {
    fn from(immediate: u64) -> Reply {
        Reply { immediate: Some(immediate), mailbox: Vec::new() }
    }
}

impl From<Vec<u8>> for Reply {
    fn from(mailbox: Vec<u8>) -> Reply {
        Reply { immediate: None, mailbox }
    }
}

impl Call {
    pub fn parse(register: &[u8]) -> Call {
        Call {
            opcode: hcr::OPCODE.get(register) as u16,
            op_modifier: hcr::OP_MODIFIER.get(register) as u8,
            in_modifier: hcr::IN_MODIFIER.get32(register),
            in_param: hcr::IN_PARAM.get(register),
            out_param: hcr::OUT_PARAM.get(register),
        }
    }

    pub fn command(&self) -> Checked<&'static Command> {
        Command::by_opcode(self.opcode)
            .ok_or_else(|| rules::COMMAND_UNKNOWN.broken("the model has no such command"))
    }

    /// Reads the input mailbox, if the command has one.
    pub fn input(&self, hca: &Hca) -> Checked<Vec<u8>> {
        let command = self.command()?;
        let Some(layout) = command.input(self.op_modifier, self.in_modifier) else { return Ok(Vec::new()) };
        let mut mailbox = vec![0; layout.size];
        if command.takes_pages() {
            let (count, most) = (self.in_modifier as usize, PAGE as usize / page::SIZE);
            require!(
                (1..=most).contains(&count),
                PAGE_LIST in hcr::IN_MODIFIER,
                "a mailbox holds 1 to {most} pages, not {count}"
            );
            mailbox.resize(count * page::SIZE, 0);
        }
        // These two take nothing from the mailbox that Linux gives them.
        if self.in_param != 0 || !matches!(command.op, Op::ToErr | Op::Rts2Sqd) {
            check_mailbox(hca, self.in_param).map_err(|failure| failure.in_field(hcr::IN_PARAM))?;
            hca.bus.read(self.in_param, &mut mailbox)?;
        }
        Ok(mailbox)
    }

    /// Runs the command, and writes its output mailbox.
    pub fn execute(&self, hca: &mut Hca, qps: &mut Qps, input: &[u8]) -> Checked<Reply> {
        let command = self.command()?;
        let modifier = self.op_modifier;
        hca.log.subject = Subject::Command(command.name, self.in_modifier);
        require!(
            command.stages.contains(&hca.stage),
            COMMAND_ORDER,
            "{}",
            out_of_order(hca.stage, *command.stages.start())
        );
        require!(
            command.modifiers >> modifier & 1 != 0,
            COMMAND_PARAMETER in hcr::OP_MODIFIER,
            "it cannot be {modifier}"
        );
        // iPXE gives HW2SW_MPT no mailbox, and does not set the modifier that says so.
        let lacks_mailbox =
            command.op == Op::Hw2SwMpt && modifier == 0 && self.out_param == 0 && !hca.bus.blind;
        advise!(hca.log, !lacks_mailbox, COMMAND_PARAMETER in hcr::OUT_PARAM, "op modifier 0 needs a mailbox");
        let has_output = command.output(modifier).is_some() && !lacks_mailbox;
        if has_output {
            check_mailbox(hca, self.out_param).map_err(|failure| failure.in_field(hcr::OUT_PARAM))?;
        }
        let mut reply = self.dispatch(command.op, hca, qps, input)?;
        if has_output {
            hca.corrupt(Output::Reply, &mut reply.mailbox);
            hca.bus.write(self.out_param, &reply.mailbox)?;
        } else {
            if let Some(value) = &mut reply.immediate {
                let mut bytes = value.to_be_bytes();
                hca.corrupt(Output::Reply, &mut bytes);
                *value = u64::from_be_bytes(bytes);
            }
            reply.mailbox.clear();
        }
        Ok(reply)
    }

    fn dispatch(&self, op: Op, hca: &mut Hca, qps: &mut Qps, input: &[u8]) -> Checked<Reply> {
        let Call { op_modifier, in_modifier: number, in_param, .. } = *self;
        Ok(match op {
            // The model is healthy if it answers.
            Op::Nop | Op::HealthCheck => Reply::default(),
            Op::QueryFw => queries::firmware(hca).into(),
            Op::QueryAdapter => queries::adapter(hca).into(),
            Op::QueryDevCap => hca.figures.capabilities.to_vec().into(),
            Op::QueryFunc => queries::function(hca, number)?.into(),
            Op::QueryHca => queries::hca(hca).into(),
            Op::QueryIfStat => queries::counter(hca, number)?.into(),
            Op::DiagRprt => queries::diagnostics(hca, number)?.into(),

            Op::MapFa => hca.lend(Area::Firmware, input)?.into(),
            Op::MapIcmAux => hca.lend(Area::Auxiliary, input)?.into(),
            Op::MapIcm => hca.lend(Area::Context, input)?.into(),
            Op::UnmapFa => hca.give_back(Area::Firmware)?.into(),
            Op::UnmapIcmAux => hca.give_back(Area::Auxiliary)?.into(),
            Op::UnmapIcm => unmap_icm(hca, qps, in_param, number)?.into(),
            Op::RunFw => hca.run_firmware()?.into(),
            Op::SetIcmSize => hca.set_icm_size(in_param)?.into(),
            Op::InitHca => hca.open(input)?.into(),
            Op::CloseHca => {
                *qps = Qps::default();
                hca.close();
                Reply::default()
            }
            Op::ModStatCfg if op_modifier == 2 => ports::guid(hca, number >> 8)?.into(),
            Op::ModStatCfg => {
                hca.log.warn(only_named_bits(&stat_cfg::LAYOUT, input));
                rules::unmodelled(input, &[stat_cfg::LOG_PAGE_SIZE])?.into()
            }
            Op::ConfigDev if op_modifier == 1 => hca.settings.to_vec().into(),
            Op::ConfigDev => ethernet::configure(hca, input)?.into(),

            Op::QueryPort => ports::query(hca, number)?.into(),
            Op::SensePort => ports::sense(hca, number)?.into(),
            Op::SetPort if op_modifier == 1 => ethernet::set(hca, number, input)?.into(),
            Op::SetPort => ports::set(hca, number, input)?.into(),
            Op::SetVlanFilter => ethernet::filter_vlans(hca, number, input)?.into(),
            Op::SetMulticastFilter => ethernet::filter_multicast(hca, op_modifier, number, in_param)?.into(),
            Op::DumpEthStats => ethernet::statistics(hca, number)?.into(),
            Op::InitPort => ports::enable(hca, number, true)?.into(),
            Op::ClosePort => ports::enable(hca, number, false)?.into(),
            Op::MadIfc => ports::mad(hca, op_modifier, number, input)?.into(),
            Op::SetNode => {
                hca.node.description.copy_from_slice(input);
                Reply::default()
            }
            // Firmware keeps no attribute from the host, and cannot be asked to.
            Op::MadDemux if op_modifier != 0 => vec![0; mad_demux::SIZE].into(),
            Op::MadDemux => {
                let kept = mad_demux::LAYOUT.fields().into_iter().map(|(_, field)| field).collect::<Vec<_>>();
                rules::unmodelled(input, &kept)?.into()
            }
            Op::GetOpReq if op_modifier == 1 => hca.acknowledge_request(number)?.into(),
            Op::GetOpReq => hca.fetch_request()?.into(),
            Op::ConfSpecialQp => qps.configure_special(hca, number)?.into(),

            Op::Sw2HwMpt => hca.create_region(number, input)?.into(),
            Op::QueryMpt => hca.query_region(number)?.into(),
            Op::Hw2SwMpt => hca.destroy_region(number)?.into(),
            Op::SyncTpt => hca.sync_regions()?.into(),
            Op::WriteMtt => hca.write_mtt(input, number)?.into(),
            Op::Sw2HwEq => hca.create_eq(number, input)?.into(),
            Op::QueryEq => hca.query_eq(number)?.into(),
            Op::Hw2SwEq => hca.destroy_eq(number)?.into(),
            Op::MapEq => hca.map_events(in_param, number)?.into(),
            Op::Sw2HwCq => hca.create_cq(number, input, op_modifier == 1)?.into(),
            Op::QueryCq => hca.query_cq(number)?.into(),
            Op::Hw2SwCq => hca.destroy_cq(number)?.into(),
            Op::ModifyCq if op_modifier == 1 => hca.moderate_cq(number, input)?.into(),
            Op::ModifyCq => hca.resize_cq(number, input)?.into(),
            Op::Sw2HwSrq => hca.create_srq(number, input)?.into(),
            Op::QuerySrq => hca.query_srq(number)?.into(),
            Op::Hw2SwSrq => hca.destroy_srq(number)?.into(),
            Op::ArmSrq => hca.arm_srq(number, in_param)?.into(),
            Op::ReadMcg => hca.read_group(number)?.into(),
            Op::WriteMcg if op_modifier == 1 => hca.write_default_group(number, input)?.into(),
            Op::WriteMcg => hca.write_group(number, input)?.into(),
            Op::MgidHash => u64::from(hca.hash_gid(mgid::GID.bytes(input))).into(),

            Op::QueryQp => qps.query(hca, number)?.into(),
            Op::ToRst => qps.reset(hca, number)?.into(),
            Op::Rst2Init
            | Op::Init2Init
            | Op::Init2Rtr
            | Op::Rtr2Rts
            | Op::Rts2Rts
            | Op::SqErr2Rts
            | Op::Rts2Sqd
            | Op::Sqd2Sqd
            | Op::Sqd2Rts
            | Op::ToErr => qps.modify(hca, op, number, input)?.into(),
        })
    }
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match Command::by_opcode(self.opcode) {
            Some(command) => write!(f, "{} {:#x}", command.name, self.in_modifier),
            None => write!(f, "command {:#x}", self.opcode),
        }
    }
}

fn check_mailbox(hca: &Hca, iova: u64) -> Checked<()> {
    require!(iova.is_multiple_of(PAGE), COMMAND_PARAMETER, "the mailbox at {iova:#x} is not 4 KiB-aligned");
    hca.bus.probe(iova, PAGE)
}

fn out_of_order(stage: Stage, earliest: Stage) -> &'static str {
    match stage {
        Stage::Boot => "RUN_FW must come first",
        Stage::Running if earliest == Stage::Open => "INIT_HCA must come first",
        Stage::Running => "firmware is already running",
        Stage::Open => "CLOSE_HCA must come first",
    }
}

/// UNMAP_ICM, which must leave every live and every reserved object its entries.
fn unmap_icm(hca: &mut Hca, qps: &Qps, start: u64, pages: u32) -> Checked<()> {
    require!(pages > 0, COMMAND_PARAMETER in hcr::IN_MODIFIER, "it must be at least one page");
    let range = start..start.saturating_add(u64::from(pages) * PAGE);
    let objects = &hca.objects;
    for (class, numbers) in objects.profile.tenants(&range) {
        let reserved = Some(numbers.start).filter(|&first| first < objects.profile.numbers(class).start);
        let live = reserved.or_else(|| match class {
            Class::Qp => qps.first_in(numbers),
            Class::Srq => objects.srqs.first_in(numbers),
            Class::Cq => objects.cqs.first_in(numbers),
            Class::Eq => objects.eqs.first_in(numbers),
            Class::Mpt => objects.mpts.first_in(numbers),
        });
        if let Some(number) = live {
            return Err(
                rules::ICM_UNMAP.broken(format_args!("{range:#x?} holds an entry of {class:?} {number:#x}"))
            );
        }
    }
    let Objects { profile, released_mpts, .. } = &mut hca.objects;
    for (_, numbers) in profile.tenants(&range).filter(|&(class, _)| class == Class::Mpt) {
        released_mpts.extract_if(numbers, |_| true).count();
    }
    hca.unmap_icm(range)
}
