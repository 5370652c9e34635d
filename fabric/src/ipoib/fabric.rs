//! What an interface keeps of the subnet administrator's answers: paths, and its groups.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use mlx4_vfio::{Gid, UdQp};

use crate::sa::{GroupRecord, Join, Membership, PathQuery, PathRecord, SubnetAdmin};

const MOST_PATHS: usize = 4096;
/// So that a flood of questions from strange ports leaves the administrator's client to others too.
const MOST_QUERIES: usize = 64;
const MOST_GROUPS: usize = 128;
/// A path is asked for again after this, and a group that is only sent to is left.
const LIFETIME: Duration = Duration::from_secs(300);
const AFTER_FAILURE: Duration = Duration::from_secs(1);

pub(super) struct Paths {
    admin: SubnetAdmin,
    pkey: u16,
    /// A failure is remembered too. Each lasts until the time beside it.
    known: HashMap<Gid, (Option<PathRecord>, Instant)>,
    queries: HashMap<Gid, PathQuery>,
}

impl Paths {
    pub(super) fn new(admin: &SubnetAdmin, pkey: u16) -> Self {
        Self { admin: admin.clone(), pkey, known: HashMap::new(), queries: HashMap::new() }
    }

    /// An old path serves while it is asked for again.
    pub(super) fn to(&mut self, gid: Gid, now: Instant) -> Option<PathRecord> {
        let (path, until) = self.known.get(&gid).copied().unwrap_or((None, now));
        if until <= now && self.queries.len() < MOST_QUERIES && !self.queries.contains_key(&gid) {
            self.queries.extend(self.admin.start_path(gid, self.pkey).map(|query| (gid, query)));
        }
        path
    }

    pub(super) fn collect_answers(&mut self, now: Instant) {
        self.queries.retain(|&gid, query| {
            let entry = match query.wait(Duration::ZERO) {
                Ok(None) => return true,
                Ok(path) => (path, now + LIFETIME),
                Err(error) => {
                    log::debug!("{error}");
                    (self.known.get(&gid).and_then(|&(old, _)| old), now + AFTER_FAILURE)
                }
            };
            if self.known.len() >= MOST_PATHS {
                self.known.clear();
            }
            self.known.insert(gid, entry);
            false
        });
    }

    pub(super) fn doubt(&mut self, now: Instant) {
        self.known.values_mut().for_each(|(_, until)| *until = now);
    }
}

struct Group {
    membership: Membership,
    is_attached: bool,
    used: Instant,
}

pub(super) struct Groups {
    admin: SubnetAdmin,
    /// Every other group is made like this one (RFC 4391, section 10).
    pub(super) broadcast: GroupRecord,
    joined: HashMap<Gid, Group>,
}

impl Groups {
    pub(super) fn new(admin: &SubnetAdmin, (membership, broadcast): (Membership, GroupRecord)) -> Self {
        let joined =
            HashMap::from([(broadcast.gid, Group { membership, is_attached: false, used: Instant::now() })]);
        Self { admin: admin.clone(), broadcast, joined }
    }

    /// Even a sender joins in full, as Linux does with most managers: a lesser member cannot create the group.
    fn join(&mut self, gid: Gid, now: Instant) -> Option<&mut Group> {
        if !self.joined.contains_key(&gid) && self.joined.len() < MOST_GROUPS {
            let membership = self
                .admin
                .start_join(Join::new(gid, self.broadcast.pkey).or_create_like(self.broadcast))
                .ok()?;
            self.joined.insert(gid, Group { membership, is_attached: false, used: now });
        }
        self.joined.get_mut(&gid)
    }

    pub(super) fn for_sending(&mut self, gid: Gid, now: Instant) -> Option<GroupRecord> {
        let group = self.join(gid, now)?;
        group.used = now;
        group.membership.wait(Duration::ZERO).ok()?
    }

    /// Makes `qp` receive from the broadcast group and `wanted`, and from no other.
    pub(super) fn listen_to(&mut self, mut wanted: HashSet<Gid>, qp: &mut UdQp, now: Instant) {
        self.broadcast = self.for_sending(self.broadcast.gid, now).unwrap_or(self.broadcast);
        wanted.insert(self.broadcast.gid);
        for &gid in &wanted {
            self.join(gid, now);
        }
        self.joined.retain(|&gid, group| {
            let (is_wanted, was_attached) = (wanted.contains(&gid), group.is_attached);
            if is_wanted != was_attached {
                match if is_wanted { qp.attach(gid) } else { qp.detach(gid) } {
                    Ok(()) => group.is_attached = is_wanted,
                    Err(error) => log::warn!("group {gid}: {error}"),
                }
            }
            is_wanted || group.is_attached || !was_attached && now - group.used < LIFETIME
        });
    }
}
