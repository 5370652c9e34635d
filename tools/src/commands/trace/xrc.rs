//! The rules of XRC that a card does not enforce. A driver that breaks one boots, and then loses or misroutes messages.
//!
//! What Linux's driver does, or what is right with some peers, is only a warning.

use std::collections::{HashMap, HashSet};
use std::hash::Hash;

use mlx4_model::layout::boot::dev_cap;
use mlx4_model::layout::command::Command;
use mlx4_model::layout::context::{PRIMARY_PATH, QP_CONTEXT, mpt, path, qpc, srqc};
use mlx4_model::layout::mad::{ATTRIBUTE_DATA, port_info, smp};
use mlx4_model::layout::wqe::{self, control, opcode, remote, service};
use mlx4_vfio::Features;

use crate::fields::meaning::XRC_TARGET_BIT;
use crate::files::trace::Event;

const BIT_23: u32 = XRC_TARGET_BIT as u32;
const MAILBOX: usize = QP_CONTEXT + qpc::SIZE;

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Target { xrcd: u32 },
    Initiator,
    Other,
}

/// Something that an object has, and that another kind of object must not have too.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Claim {
    /// A target's domain, or a plain SRQ's.
    Domain(u32),
    Pd(u32),
    Cq(u32),
    /// A target's own, or that of any other QP.
    Bit23,
}

/// Each claim, and whether a target makes it.
type Claims = Vec<(Claim, bool)>;

struct Qp {
    role: Role,
    claims: Claims,
    /// The number of its peer, if that is on this card.
    local_peer: Option<u32>,
    has_reached_rtr: bool,
    has_failed: bool,
}

struct Srq {
    xrcd: u32,
    pd: u32,
    is_xrc: bool,
    claims: Claims,
}

#[derive(Default)]
pub(super) struct Rules {
    /// The command that awaits its reply: its name, its input modifier, and whether it made an object.
    pending: Option<(&'static str, u32, bool)>,
    lacks_xrc: bool,
    reserved_domains: u32,
    /// By port.
    lids: HashMap<u32, u32>,
    qps: HashMap<u32, Qp>,
    srqs: HashMap<u32, Srq>,
    /// By index: the key, and the claim on its PD.
    regions: HashMap<u32, (u32, Claims)>,
    pd_of_key: HashMap<u32, u32>,
    claims: HashMap<(Claim, bool), usize>,
    /// The XRC SRQs that have gone since the last one was made.
    just_freed: HashSet<u32>,
    object: String,
    findings: Vec<Event>,
}

impl Rules {
    /// Gives what is wrong with `event`. A command counts from when it is given, and is undone if it is refused.
    pub(super) fn take(&mut self, event: &Event) -> Vec<Event> {
        match event {
            Event::Reset { .. } => *self = Self::default(),
            Event::Command { opcode, in_modifier, mailbox, .. } => {
                let name = Command::by_opcode(*opcode).map_or("", |command| command.name);
                self.object = format!("{name} {in_modifier:#x}");
                self.pending =
                    Some((name, *in_modifier, self.command(name, *in_modifier, &padded(&mailbox.0))));
            }
            Event::Reply { status, mailbox, .. } => match (self.pending.take(), status) {
                (Some((name, number, _)), 0) => self.learn(name, number, &padded(&mailbox.0)),
                (Some((name, number, true)), _) => self.undo(name, number),
                _ => {}
            },
            Event::Send { qpn, service: service::XRC, wqe } => {
                self.object = format!("a send on QP {qpn:#x}");
                self.send(*qpn, &wqe.0);
            }
            _ => {}
        }
        std::mem::take(&mut self.findings)
    }

    fn find(&mut self, rule: &str, field: &str, detail: &str, warning: bool) {
        self.findings.push(Event::Violation {
            rule: rule.into(),
            object: self.object.clone(),
            field: (!field.is_empty()).then(|| field.into()),
            detail: format!("{detail} (see docs/porting-xrc.md#what-a-trace-shows)"),
            warning,
        });
    }

    fn broken(&mut self, rule: &str, field: &str, detail: &str) {
        self.find(rule, field, detail, false);
    }

    fn warn(&mut self, rule: &str, field: &str, detail: &str) {
        self.find(rule, field, detail, true);
    }

    fn learn(&mut self, name: &str, number: u32, reply: &[u8]) {
        const PORT_INFO: u64 = 0x15;
        if name == "QUERY_DEV_CAP" {
            self.lacks_xrc = !Features::from_bits_retain(dev_cap::FLAGS.get(reply)).contains(Features::XRC);
            self.reserved_domains = dev_cap::RESERVED_XRCDS.get32(reply);
        } else if name == "MAD_IFC" && smp::ATTRIBUTE.get(reply) == PORT_INFO {
            self.lids.insert(number & 0xff, port_info::LID.get32(&reply[ATTRIBUTE_DATA..]));
        }
    }

    /// Says whether it made an object.
    fn command(&mut self, name: &str, number: u32, mailbox: &[u8]) -> bool {
        let (qpn, context) = (number & 0xff_ffff, &mailbox[QP_CONTEXT..]);
        let is_of_a_qp = name.ends_with("_QP") && name != "CONF_SPECIAL_QP";
        if is_of_a_qp && qpn & BIT_23 == 0 && self.is_target(qpn | BIT_23) {
            self.broken(
                "xrc-bit-23",
                "",
                &format!("bit 23 is missing: the target was made as {:#x}", qpn | BIT_23),
            );
        }
        match name {
            "RST2INIT_QP" if !self.qps.contains_key(&qpn) => self.create_qp(qpn, context),
            "SW2HW_SRQ" if !self.srqs.contains_key(&number) => self.create_srq(number, mailbox),
            "SW2HW_MPT" if !self.regions.contains_key(&number) => self.create_region(number, mailbox),
            _ => {
                self.change(name, qpn, context);
                return false;
            }
        }
        true
    }

    fn change(&mut self, name: &str, number: u32, context: &[u8]) {
        match name {
            "INIT2RTR_QP" => self.connect(number, context),
            "2ERR_QP" => self.qps.get_mut(&number).into_iter().for_each(|qp| qp.has_failed = true),
            "2RST_QP" => {
                if self.is_target(number)
                    && self.qps.get(&number).is_some_and(|qp| qp.has_reached_rtr && !qp.has_failed)
                {
                    let detail =
                        "2ERR_QP has not come first, so a message that is half received keeps its SRQ's WQE";
                    self.warn("xrc-teardown", "", detail);
                }
                self.undo("RST2INIT_QP", number);
            }
            "HW2SW_SRQ" => {
                self.just_freed.extend(self.srqs.get(&number).filter(|srq| srq.is_xrc).map(|_| number));
                self.undo("SW2HW_SRQ", number);
            }
            "HW2SW_MPT" => self.undo("SW2HW_MPT", number),
            _ => {}
        }
    }

    /// Forgets the object that the command `name` made.
    fn undo(&mut self, name: &str, number: u32) {
        let claims = match name {
            "RST2INIT_QP" => self.qps.remove(&number).map(|qp| qp.claims),
            "SW2HW_SRQ" => self.srqs.remove(&number).map(|srq| srq.claims),
            "SW2HW_MPT" => self.regions.remove(&number).map(|(key, claims)| {
                self.pd_of_key.remove(&key);
                claims
            }),
            _ => None,
        };
        claims.into_iter().flatten().for_each(|claim| count_down(&mut self.claims, claim));
    }

    fn is_target(&self, qpn: u32) -> bool {
        self.qps.get(&qpn).is_some_and(|qp| matches!(qp.role, Role::Target { .. }))
    }

    fn claim(&mut self, claims: &[Claim], is_target: bool) -> Claims {
        for &claim in claims {
            *self.claims.entry((claim, is_target)).or_default() += 1;
            if !self.claims.contains_key(&(claim, !is_target)) {
                continue;
            }
            let (rule, field, detail) = match claim {
                Claim::Domain(xrcd) => (
                    "xrc-plain-srq",
                    "xrcd",
                    format!("a target and an SRQ without a cqn are both in domain {xrcd:#x}; an XRC SRQ needs its CQ, and a plain one a domain that no target has"),
                ),
                Claim::Pd(pd) => ("xrc-domain-pd", "pd", format!("a target shares PD {pd:#x} with a queue or a region; its domain needs one of its own")),
                Claim::Cq(cqn) => ("xrc-domain-cq", "", format!("a target shares CQ {cqn:#x} with a queue; its domain needs one of its own")),
                Claim::Bit23 => ("xrc-bit-23", "", "a QP that is no target has bit 23 beside a target, so a poller would take its receives for XRC's".into()),
            };
            self.broken(rule, field, &detail);
        }
        claims.iter().map(|&claim| (claim, is_target)).collect()
    }

    /// For each target and each XRC SRQ.
    fn check_domain(&mut self, xrcd: u32) {
        if self.lacks_xrc {
            self.broken("xrc-capability", "", "the card has no XRC: bit 3 of QUERY_DEV_CAP's flags is clear");
        }
        if xrcd < self.reserved_domains {
            let detail =
                format!("domain {xrcd:#x} is among the {} that the card reserves", self.reserved_domains);
            self.warn("xrc-reserved-domain", "xrcd", &detail);
        }
    }

    fn create_qp(&mut self, qpn: u32, context: &[u8]) {
        let (xrcd, has_bit) = (qpc::XRCD.get32(context), qpn & BIT_23 != 0);
        let role = match (qpc::SERVICE.get(context) as u8, xrcd) {
            (service::XRC, 0) => Role::Initiator,
            (service::XRC, _) => Role::Target { xrcd },
            _ => Role::Other,
        };
        let mut claims = vec![Claim::Pd(qpc::PD.get32(context))];
        claims.extend([qpc::SEND_CQN, qpc::RECEIVE_CQN].map(|field| Claim::Cq(field.get32(context))));
        match role {
            Role::Target { .. } => {
                self.check_domain(xrcd);
                if !has_bit {
                    let detail = "bit 23 is missing from the number of a QP with a domain, so no poller could route this target's completions";
                    self.broken("xrc-bit-23", "", detail);
                } else if qpc::QPN.get32(context) == qpn & !BIT_23 {
                    self.broken(
                        "xrc-bit-23",
                        "qpn",
                        "bit 23 is missing from the context's copy of the number",
                    );
                }
                if !qpc::MTT_ADDRESS.is_set(context) {
                    self.broken(
                        "xrc-queues",
                        "mtt_address",
                        "a target needs a send ring, though it never uses it",
                    );
                }
                claims.extend([Claim::Domain(xrcd), Claim::Bit23]);
            }
            Role::Initiator if has_bit => {
                let detail = "it has bit 23 but no domain: a target needs xrcd at RST2INIT_QP, and an initiator a number below 2^23";
                self.broken("xrc-bit-23", "xrcd", detail);
            }
            Role::Other if xrcd != 0 => {
                self.broken("xrc-service", "service", "a QP with a domain must have service 6")
            }
            Role::Other if has_bit => claims.push(Claim::Bit23),
            _ => {}
        }
        let has_ring = !matches!(qpc::LOG_RQ_SIZE.get(context), 0 | 0x1f);
        if role != Role::Other && (has_ring || qpc::USES_SRQ.is_set(context)) {
            let field = if has_ring { "log_rq_size" } else { "uses_srq" };
            self.broken(
                "xrc-queues",
                field,
                "an XRC QP has no receive queue and no SRQ: each message names one",
            );
        }
        let claims = self.claim(&claims, matches!(role, Role::Target { .. }));
        self.qps
            .insert(qpn, Qp { role, claims, local_peer: None, has_reached_rtr: false, has_failed: false });
    }

    fn create_srq(&mut self, srqn: u32, context: &[u8]) {
        let [xrcd, cqn, pd] = [srqc::XRCD, srqc::CQN, srqc::PD].map(|field| field.get32(context));
        let is_xrc = cqn != 0;
        if is_xrc && xrcd == 0 {
            self.broken(
                "xrc-srq-domain",
                "xrcd",
                "an SRQ with a CQ has no domain, so no target can reach it",
            );
        } else if is_xrc {
            self.check_domain(xrcd);
        }
        if std::mem::take(&mut self.just_freed).contains(&srqn) {
            let detail =
                "its number has only just been freed, so a stale CQE or message would find the new SRQ";
            self.warn("xrc-srqn-reuse", "", detail);
        }
        let claims =
            self.claim(&[Claim::Pd(pd), if is_xrc { Claim::Cq(cqn) } else { Claim::Domain(xrcd) }], false);
        self.srqs.insert(srqn, Srq { xrcd, pd, is_xrc, claims });
    }

    fn create_region(&mut self, index: u32, entry: &[u8]) {
        let (key, pd) = (mpt::KEY.get32(entry).rotate_left(8), mpt::PD.get32(entry));
        // Linux gives each PD a physical region, on a card without the reserved key.
        let claims =
            if mpt::PHYSICAL.is_set(entry) { Vec::new() } else { self.claim(&[Claim::Pd(pd)], false) };
        self.pd_of_key.insert(key, pd);
        self.regions.insert(index, (key, claims));
    }

    fn connect(&mut self, qpn: u32, context: &[u8]) {
        let (peer, lid) = (qpc::REMOTE_QPN.get32(context), path::REMOTE_LID.at(PRIMARY_PATH).get32(context));
        let is_local = path::FORCE_LOOPBACK.at(PRIMARY_PATH).is_set(context)
            || lid != 0 && self.lids.values().any(|&own| own == lid);
        let Some(qp) = self.qps.get_mut(&qpn) else { return };
        (qp.has_reached_rtr, qp.local_peer) = (true, is_local.then_some(peer));
        let role = qp.role;
        let peers_role = self.qps.get(&peer).filter(|_| is_local).map(|peer| peer.role);
        match (role, peers_role) {
            (Role::Initiator, None) if peer & BIT_23 == 0 && is_local => {
                self.broken(
                    "xrc-bit-23",
                    "remote_qpn",
                    &format!("bit 23 is missing from the target's number, {peer:#x}"),
                );
            }
            (Role::Initiator, None) if peer & BIT_23 == 0 => {
                let detail = format!(
                    "bit 23 is missing from the target's number, {peer:#x}, which is right only if the peer is no mlx4"
                );
                self.warn("xrc-bit-23", "remote_qpn", &detail);
            }
            (_, None) | (Role::Other, Some(Role::Other)) => {}
            (Role::Initiator, Some(Role::Target { .. })) | (Role::Target { .. }, Some(Role::Initiator)) => {}
            _ => self.broken(
                "xrc-peer",
                "remote_qpn",
                &format!("QP {peer:#x} is of the wrong kind: XRC connects an initiator and a target"),
            ),
        }
    }

    fn send(&mut self, qpn: u32, wqe: &[u8]) {
        let (code, srqn) = (control::OPCODE.get(wqe) as u8, control::SRQN.get32(wqe));
        if matches!(
            code,
            opcode::NOP | opcode::BIND_WINDOW | opcode::FAST_REGISTER | opcode::LOCAL_INVALIDATE
        ) {
            return;
        } else if self.is_target(qpn) {
            return self.broken(
                "xrc-peer",
                "",
                "this QP has a domain, so it is a target, and those send nothing",
            );
        } else if srqn == 0 {
            return self.broken(
                "xrc-srqn",
                "control.srqn",
                "it names no SRQ; every request needs one, in bits 31:8 of dword 2",
            );
        }
        // The rest shows only where both ends are in the trace.
        let peer = self.qps.get(&qpn).and_then(|qp| self.qps.get(&qp.local_peer?));
        let Some(&Qp { role: Role::Target { xrcd }, has_reached_rtr, .. }) = peer else { return };
        if !has_reached_rtr {
            self.broken("xrc-peer", "", "its target has not reached RTR");
        }
        let has_key = wqe::headers(service::XRC, code).len() > 1;
        let key = remote::RKEY.at(control::SIZE).get32(wqe);
        match self.srqs.get(&srqn) {
            None => self.broken(
                "xrc-srqn",
                "control.srqn",
                &format!("SRQ {srqn:#x} does not exist, or has gone; that breaks the whole connection"),
            ),
            Some(srq) if srq.xrcd != xrcd => {
                let detail =
                    format!("SRQ {srqn:#x} is in domain {:#x}, and the target in {xrcd:#x}", srq.xrcd);
                self.broken("xrc-srq-domain", "control.srqn", &detail);
            }
            Some(srq) if has_key && self.pd_of_key.get(&key).is_some_and(|&pd| pd != srq.pd) => {
                self.warn(
                    "xrc-key",
                    "remote.rkey",
                    &format!("the region is not in the PD of SRQ {srqn:#x}, where the key is checked"),
                );
            }
            Some(_) => {}
        }
    }
}

/// With the zeroes that a trace leaves out.
fn padded(mailbox: &[u8]) -> Vec<u8> {
    let mut bytes = mailbox.to_vec();
    bytes.resize(MAILBOX.max(smp::SIZE), 0);
    bytes
}

fn count_down<K: Hash + Eq>(counts: &mut HashMap<K, usize>, key: K) {
    if let Some(count @ 2..) = counts.remove(&key) {
        counts.insert(key, count - 1);
    }
}
